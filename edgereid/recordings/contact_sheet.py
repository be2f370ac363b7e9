"""Renders contact sheets of saved crops, grouped by identity, for a visual review of the labels."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from edgereid.data.listing import CONTACT_SHEET_PREFIX
from edgereid.recordings.annotation import draw_label
from edgereid_runtime.arrays import Pixels
from edgereid_runtime.images.decode import decode_image
from edgereid_runtime.system.files import atomic_write

_CROP_WIDTH, _CROP_HEIGHT = 56, 112  # of a crop, in pixels
_LINE_HEIGHT, _PADDING = 18, 12  # in pixels; the padding surrounds each sequence
_CROPS_PER_SEQUENCE, _SEQUENCES_PER_ROW, _ROWS_PER_SHEET = 4, 6, 12
_SEQUENCE_WIDTH = _CROPS_PER_SEQUENCE * _CROP_WIDTH + _PADDING
_WHITE, _HEADING_COLOR = (255, 255, 255), (255, 225, 150)


def write_contact_sheets(
    directory: Path, sequences_by_identity: Mapping[int, Sequence[list[Path]]], names: Mapping[int, str]
) -> None:
    """Writes contact-sheet-1.jpg and so on, which show every sequence (a list of crop files) of every identity."""
    rows = _iter_contact_sheet_row_images(sequences_by_identity, names)
    for number, sheet in enumerate(iter(lambda: list(islice(rows, _ROWS_PER_SHEET)), []), 1):
        with atomic_write(directory / f"{CONTACT_SHEET_PREFIX}{number}.jpg", private=True) as temporary_path:
            Image.fromarray(np.vstack(sheet)).save(temporary_path, quality=90)


def _iter_contact_sheet_row_images(
    sequences_by_identity: Mapping[int, Sequence[list[Path]]], names: Mapping[int, str]
) -> Iterator[Pixels]:
    for identity_id, sequences in sequences_by_identity.items():
        heading = sequences[0][0].parents[2].name + (f" ({names[identity_id]})" if identity_id in names else "")
        for first in range(0, len(sequences), _SEQUENCES_PER_ROW):
            row = np.full(
                (2 * _LINE_HEIGHT + _CROP_HEIGHT + _PADDING, _SEQUENCES_PER_ROW * _SEQUENCE_WIDTH + _PADDING, 3),
                255,
                np.uint8,
            )
            draw_label(
                row, f"{heading}, continued" if first else heading, _PADDING, _LINE_HEIGHT, _LINE_HEIGHT, _HEADING_COLOR
            )
            for column, files in enumerate(sequences[first : first + _SEQUENCES_PER_ROW]):
                left = _PADDING + column * _SEQUENCE_WIDTH
                row[_LINE_HEIGHT:-_PADDING, left : left + _SEQUENCE_WIDTH - _PADDING] = _render_captioned_crop_strip(
                    files
                )
            yield row


def _render_captioned_crop_strip(files: Sequence[Path]) -> Pixels:
    """Returns evenly spaced crops of a sequence, captioned with its track and camera directory names."""
    image = np.full((_CROP_HEIGHT + _LINE_HEIGHT, _CROPS_PER_SEQUENCE * _CROP_WIDTH, 3), 255, np.uint8)
    file_indices = np.linspace(0, len(files) - 1, min(len(files), _CROPS_PER_SEQUENCE)).round().astype(int)
    for column, index in enumerate(file_indices):
        crop = Image.fromarray(decode_image(files[index])).resize((_CROP_WIDTH, _CROP_HEIGHT))
        image[:_CROP_HEIGHT, column * _CROP_WIDTH : (column + 1) * _CROP_WIDTH] = np.asarray(crop)
    sequence = files[0].parent
    draw_label(
        image, f"{sequence.name} in {sequence.parent.name}", 0, _CROP_HEIGHT + _LINE_HEIGHT, _LINE_HEIGHT, _WHITE
    )
    return image
