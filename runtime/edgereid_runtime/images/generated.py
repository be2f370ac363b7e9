"""Generates synthetic test images. Exported models store their outputs for them, so the images must never change."""

from functools import lru_cache

import numpy as np

from edgereid_runtime.arrays import Pixels

# Background, shirt and trousers. The colors are saturated, so that swapped channels are detected.
_COLORS = [
    [(150, 150, 140), (220, 30, 30), (20, 40, 160)],
    [(70, 110, 60), (30, 60, 220), (230, 200, 40)],
    [(190, 170, 130), (30, 180, 60), (140, 20, 110)],
    [(60, 70, 100), (240, 150, 20), (20, 150, 170)],
]
_SKIN, _DARK = (205, 160, 130), (35, 28, 25)
# A walking person as capsules, from back to front: x1, y1, x2, y2 and the radius, in percent of the person's height.
_CAPSULES = [
    ("trousers", (-4, 50, -8, 72, 5)),
    ("trousers", (-8, 72, -13, 93, 3.5)),
    ("trousers", (4, 50, 7, 72, 5)),
    ("trousers", (7, 72, 8, 94, 3.5)),
    ("dark", (-13, 96, -17, 97, 2.5)),
    ("dark", (8, 97, 13, 97, 2.5)),
    ("skin", (0, 10, 0, 18, 2.5)),
    ("skin", (-14, 36, -15, 51, 2.2)),
    ("skin", (14, 36, 13, 51, 2.2)),
    ("shirt", (-10, 20, -14, 37, 3.2)),
    ("shirt", (10, 20, 14, 37, 3.2)),
    ("shirt", (-7, 20, 7, 20, 4)),
    ("shirt", (0, 25, 0, 44, 9.5)),
    ("dark", (0, 5, 0, 6, 5.2)),
    ("skin", (0, 7.5, 0, 9.5, 4.3)),
]


def draw_test_images(height: int, width: int) -> Pixels:
    """Returns four RGB drawings of a standing person, as uint8 [4, height, width, 3]."""
    y = (np.arange(height) * 100 // height)[:, None]
    from_center = np.abs((2 * np.arange(width) + 1) * 50 // width - 50)
    frames = np.empty((len(_COLORS), height, width, 3), np.uint8)
    for frame, (background, shirt, trousers) in zip(frames, _COLORS, strict=True):
        frame[:] = background
        frame[(y >= 4) & (y < 17) & (from_center < 11)] = (205, 160, 130)
        frame[(y >= 17) & (y < 54) & (from_center < 28)] = shirt
        frame[(y >= 54) & (y < 96) & (from_center < 22) & (from_center > 3)] = trousers
    return frames


def draw_test_scenes(height: int, width: int) -> Pixels:
    """Returns four RGB drawings of three walking people, as uint8 [4, height, width, 3], on which detectors fire."""
    return _draw_cached_test_scenes(height, width).copy()


@lru_cache(maxsize=1)  # the self-test and auto-tuning need the same scenes, which take as long as several inferences
def _draw_cached_test_scenes(height: int, width: int) -> Pixels:
    frames = np.empty((len(_COLORS), height, width, 3), np.uint8)
    for frame_index, frame in enumerate(frames):
        frame[:] = _COLORS[frame_index][0]
        for column in range(3):
            _, shirt, trousers = _COLORS[(frame_index + column) % len(_COLORS)]
            colors = {"shirt": shirt, "trousers": trousers, "skin": _SKIN, "dark": _DARK}
            person_height = min(height, width) * (3 + (frame_index + 2 * column) % 4) // 10
            top, left = (height - person_height) * (1 + (frame_index + column) % 3) // 4, column * width // 3
            _draw_person(frame[top : top + person_height, left : left + width // 3], colors)
    return frames


def _draw_person(canvas: Pixels, colors: dict[str, tuple[int, int, int]]) -> None:
    """Draws `_CAPSULES` in the center of `canvas`, at its full height."""
    margin = max(0, (canvas.shape[1] - len(canvas) // 2) // 2)  # the person is under half as wide as high
    canvas = canvas[:, margin : canvas.shape[1] - margin]
    height, width = canvas.shape[:2]
    y, x = np.arange(height)[:, None] * 100 / height, (np.arange(width) - width // 2) * 100 / height
    for part, (x1, y1, x2, y2, radius) in _CAPSULES:
        dx, dy = x2 - x1, y2 - y1
        position = np.clip(((x - x1) * dx + (y - y1) * dy) / (dx**2 + dy**2), 0, 1)
        squared_distance = (x - x1 - position * dx) ** 2 + (y - y1 - position * dy) ** 2
        is_inside = squared_distance < radius**2
        shading = 1 - squared_distance[is_inside, None] / radius**2 / 3
        canvas[is_inside] = shading * colors[part]


def generate_black_white_noise_frames(height: int, width: int) -> Pixels:
    """Returns a black frame, a white one and one of noise, as uint8 [3, height, width, 3]."""
    generator = np.random.RandomState(0)  # the legacy generator, whose stream is frozen
    noise = generator.randint(0, 256, (height, width, 3), dtype=np.uint8)
    return np.stack([np.zeros_like(noise), np.full_like(noise, 255), noise])
