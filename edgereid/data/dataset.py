"""Defines `Dataset` and `Tracklet`, which every layout reader returns."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from edgereid.data.lighting import simulate_infrared
from edgereid_runtime.arrays import Pixels
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.images.decode import decode_image

CUSTOM_LAYOUT = "[train|test/]<person>/[<camera>/[<sequence>/]]<frame>"


class UnlabeledError(EdgeReidError):
    """The directory's layout gives no identity labels."""


@dataclass(frozen=True)
class Tracklet:
    """The image files of a sequence of crops of one person from one camera. A still is a one-frame tracklet.

    Iteration decodes the crops in order.
    """

    person: str  # the identity label
    camera: str
    frames: tuple[Path, ...]
    infrared: bool = False
    simulated: bool = False  # the files are visible-light images, converted to infrared when decoded
    thumbnail: bytes = field(default=b"", compare=False, repr=False)  # of the middle frame, if it has been decoded
    source_group: int | None = field(default=None, compare=False)  # equal for duplicates and for frames of one video

    def read_crop(self, index: int) -> Pixels:
        """Decodes the frame at `index` as RGB [H, W, 3], and converts it to infrared if `simulated` is set."""
        path = self.frames[index]
        return simulate_infrared(decode_image(path)) if self.simulated else decode_image(path)

    def __len__(self) -> int:
        return len(self.frames)

    def __iter__(self) -> Iterator[Pixels]:
        return map(self.read_crop, range(len(self)))

    def get_clip(self, start: int, length: int) -> "Tracklet":
        """Returns the clip of up to `length` frames that begins at frame `start`."""
        return replace(self, frames=self.frames[start : start + length])


@dataclass(frozen=True)
class Dataset:
    """A dataset's tracklets, split by identity into training and test sets.

    Attributes:
        root: The dataset's directory.
        layout: The detected layout, which selects the evaluation protocol.
        train: The tracklets of the training identities.
        test: The tracklets of the test identities, which form the evaluation gallery.
        queries: The query tracklets, which may also be in `test`. If empty, every tracklet in `test` is a query.
        split_by_hash: Whether the directory defined no split, so that identities were held out by label hash.
    """

    root: Path
    layout: Literal["WARD", "Market-1501", "MSMT17", "MARS", "SYSU-MM01", "folders"]
    train: list[Tracklet]
    test: list[Tracklet]
    queries: list[Tracklet] = field(default_factory=list)
    split_by_hash: bool = False

    @property
    def description(self) -> str:
        """The layout's name for messages. Other datasets also use Market-1501's layout, so it is labeled as one."""
        return "Market-1501 layout" if self.layout == "Market-1501" else self.layout

    def with_simulated_infrared(self, cameras: Collection[str]) -> "Dataset":
        """Returns a copy in which the visible tracklets of `cameras` are decoded as simulated infrared.

        Raises:
            EdgeReidError: A name in `cameras` is not a camera of this dataset.
        """
        known = {tracklet.camera for tracklet in self.train + self.test + self.queries}
        if unknown := set(cameras) - known:
            raise EdgeReidError(
                f"Cannot simulate infrared for camera {min(unknown)}: the cameras are {', '.join(sorted(known))}."
            )

        def convert_tracklet(tracklet: Tracklet) -> Tracklet:
            is_selected = tracklet.camera in cameras and not tracklet.infrared
            return replace(tracklet, infrared=True, simulated=True) if is_selected else tracklet

        train, test, queries = (list(map(convert_tracklet, split)) for split in (self.train, self.test, self.queries))
        return replace(self, train=train, test=test, queries=queries)
