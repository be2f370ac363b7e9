"""Renders a synthetic re-ID dataset for the demo and the tests, with two visible cameras and one infrared camera."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from edgereid.data.lighting import simulate_infrared
from edgereid_runtime.arrays import Pixels

HEIGHT, WIDTH = 128, 64
CAMERAS = ("day1", "day2", "night")

Color = tuple[int, ...]


@dataclass(frozen=True)
class _Appearance:
    shirt: Color
    marking: Color
    trousers: Color
    hair: Color
    pattern: str
    bag_side: int  # -1, 1, or 0 for none
    shoulder_half_width: float  # in pixels
    hem_y: float  # in pixels from the top of the crop
    trouser_fraction: float  # of the leg length


def write_synthetic_dataset(root: Path, train: int, test: int, frames: int = 10, seed: int = 0) -> None:
    """Renders random identities, and writes them in the layout train|test/<person>/<camera>/<frame>.

    Args:
        root: The output directory.
        train: The number of training identities.
        test: The number of test identities.
        frames: The number of frames per identity and camera.
        seed: The random seed. Equal seeds give identical images.
    """
    for identity_id in range(train + test):
        rng = np.random.default_rng([seed, identity_id])
        appearance = _sample_appearance(rng)
        for camera in CAMERAS:
            directory = root / ("train" if identity_id < train else "test") / f"person{identity_id}" / camera
            directory.mkdir(parents=True)
            for index, frame in enumerate(_render_frames(appearance, frames, rng)):
                pixels = simulate_infrared(np.asarray(frame)) if camera == "night" else np.asarray(frame)
                Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=92)


def render_synthetic_tracklet(identity_id: int, frame_count: int, rng: np.random.Generator) -> list[Pixels]:
    """Returns RGB crops of a walking person. `identity_id` seeds the appearance, and `rng` draws the background."""
    appearance = _sample_appearance(np.random.default_rng(identity_id))
    return [np.asarray(frame) for frame in _render_frames(appearance, frame_count, rng)]


def render_synthetic_walk(identity_id: int) -> list[Image.Image]:
    """Returns one gait cycle of a person as RGBA images with a transparent background."""
    appearance = _sample_appearance(np.random.default_rng(identity_id))
    sprites = [Image.new("RGBA", (WIDTH, HEIGHT)) for _ in range(10)]
    for index, sprite in enumerate(sprites):
        _draw_person(ImageDraw.Draw(sprite), appearance, WIDTH / 2, 0, math.sin(math.tau * index / len(sprites)))
    return sprites


def _sample_color(rng: np.random.Generator) -> Color:
    return tuple(rng.integers(10, 246, 3).tolist())


def _sample_appearance(rng: np.random.Generator) -> _Appearance:
    return _Appearance(
        shirt=_sample_color(rng),
        marking=_sample_color(rng),
        trousers=_sample_color(rng),
        hair=(int(rng.integers(10, 200)),) * 3,
        pattern=str(rng.choice(["plain", "hoops", "stripe", "band", "badge"])),
        bag_side=int(rng.integers(-1, 2)),
        shoulder_half_width=rng.uniform(9, 17),
        hem_y=rng.uniform(56, 84),
        trouser_fraction=float(rng.choice([0.4, 0.7, 1.0])),
    )


def _render_frames(appearance: _Appearance, frame_count: int, rng: np.random.Generator) -> list[Image.Image]:
    """Renders one tracklet with a random cluttered background and lighting, which mislead an untrained model."""
    scene = Image.new("RGB", (WIDTH + 3 * frame_count, HEIGHT), _sample_color(rng))
    for _ in range(6):
        x, y, width, height = rng.integers([-20, -20, 8, 8], [scene.width, HEIGHT, 40, 70]).tolist()
        ImageDraw.Draw(scene).rectangle((x, y, x + width, y + height), _sample_color(rng))
    gains, phase = rng.uniform(0.75, 1.15) * rng.uniform(0.92, 1.08, 3), rng.uniform(0, math.tau)
    sequence = []
    for index in range(frame_count):
        frame = scene.crop((3 * index, 0, 3 * index + WIDTH, HEIGHT))
        x, y = WIDTH / 2 + rng.uniform(-4, 4), rng.uniform(-3, 3)
        _draw_person(ImageDraw.Draw(frame), appearance, x, y, math.sin(phase + index))
        pixels = np.asarray(frame) * gains + 4 * rng.standard_normal((HEIGHT, WIDTH, 3), np.float32)
        sequence.append(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
    return sequence


def _draw_person(draw: ImageDraw.ImageDraw, appearance: _Appearance, x: float, y: float, leg_swing: float) -> None:
    skin, half_width, top, hem = (214, 170, 140), appearance.shoulder_half_width, y + 25, y + appearance.hem_y
    for side in (-1, 1):
        hip, swing, length = x + side * half_width / 2, side * leg_swing * 8, y + 122 - hem
        draw.line((hip, hem - 2, hip + swing, hem + length), skin, 6)
        draw.line(
            (hip, hem - 2, hip + swing * appearance.trouser_fraction, hem + length * appearance.trouser_fraction),
            appearance.trousers,
            int(half_width - 1),
        )
        draw.line(
            (x + side * half_width, top + 2, x + side * (half_width + 3) - swing / 2, top + 38), appearance.shirt, 5
        )
    draw.rectangle((x - half_width, top, x + half_width, hem), appearance.shirt)
    markings: dict[str, list[tuple[float, ...]]] = {
        "plain": [],
        "hoops": [(-half_width, row, half_width, row + 4) for row in range(4, int(hem - top) - 4, 10)],
        "stripe": [(-3, 0, 3, hem - top)],
        "band": [(-half_width, 8, half_width, 20)],
        "badge": [(-6, 10, 6, 22)],
    }
    for left, upper, right, lower in markings[appearance.pattern]:
        draw.rectangle((x + left, top + upper, x + right, top + lower), appearance.marking)
    draw.ellipse((x - 8, y + 6, x + 8, top), skin)
    draw.chord((x - 9, y + 4, x + 9, top), 180, 360, appearance.hair)
    if appearance.bag_side:
        bag = x + appearance.bag_side * (half_width + 4)
        draw.rectangle((bag - 6, top + 30, bag + 6, top + 48), appearance.marking)
