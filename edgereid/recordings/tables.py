"""Reads delimited text tables, as trackers and spreadsheets write them."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.files import read_text

MAX_FILE_SIZE_MB = 500
_DELIMITERS = "\t;|,"  # commas last, since beside any other they are decimal commas
_SAMPLE_LINE_COUNT = 100
_SPREADSHEET_ERROR = re.compile(r"#(N/\w|Н/Д|NV|\S*[A-ZА-Я0][!?])")  # noqa: RUF001


class Table:
    """Holds a text file whose cells are separated by commas, semicolons, tabs, bars or spaces.

    Iterating over it yields each row that is neither empty nor blank, as its line number and its cells.

    Args:
        path: The file.
        description: The file's role in error messages, such as "track file".
    """

    def __init__(self, path: Path, description: str) -> None:
        if not path.is_file():
            raise EdgeReidError(f"There is no {description} at {path}.")
        if is_binary_file(path):
            raise EdgeReidError(
                f"{path} is given as a {description}, but is not text. Save it as CSV, or check the argument order."
            )
        if path.stat().st_size > MAX_FILE_SIZE_MB * 1e6:
            raise EdgeReidError(
                f"{path} has {path.stat().st_size:,} bytes, which is over {MAX_FILE_SIZE_MB} MB, "
                f"the limit for a {description}. Split the recording."
            )
        self.path = path
        self._lines = read_text(path).split("\n")
        self.delimiter = _detect_delimiter(self._lines)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        lines = (" ".join(line.split()) for line in self._lines) if self.delimiter == " " else self._lines
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield reader.line_num, cells
        except csv.Error as error:
            raise self.build_error(reader.line_num, f"it is not CSV ({error}).") from error

    def parse_number(self, cell: str) -> float:
        """Parses a cell as a float, with a decimal comma unless the delimiter is a comma. Raises ValueError."""
        return float(cell if self.delimiter == "," else cell.replace(",", "."))

    def is_number(self, cell: str) -> bool:
        """Returns whether a cell holds a number."""
        try:
            self.parse_number(cell)
        except ValueError:
            return False
        return True

    def build_error(self, line: int, message: str) -> EdgeReidError:
        """Returns an error whose message starts with the file and `line`."""
        return EdgeReidError(f"{self.path}, line {line}: {message}")


def is_binary_file(path: Path) -> bool:
    """Returns whether a file starts with bytes that UTF-8 or UTF-16 text does not contain."""
    with path.open("rb") as file:
        prefix = file.read(1024)
    return b"\0" in prefix and not prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def is_spreadsheet_error(cell: str) -> bool:
    """Returns whether a cell holds the result of a failed formula, such as #N/A or #REF!."""
    return _SPREADSHEET_ERROR.fullmatch(cell.strip()) is not None


def is_comment(cells: Sequence[str]) -> bool:
    """Returns whether a row is a comment."""
    return cells[0].lstrip().startswith("#") and not is_spreadsheet_error(cells[0])


def find_column_index(header: Sequence[str], names: str) -> int | None:
    """Returns the index of the column with the first of the space-separated `names`, ignoring case and punctuation."""
    normalized_header = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    return next((normalized_header.index(name) for name in names.split() if name in normalized_header), None)


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Returns the delimiter in most of the first lines, so that a title or one unusual cell does not change it."""
    sample = [line for line in lines[:_SAMPLE_LINE_COUNT] if line.strip() and not line.startswith("#")]
    return next(
        (delimiter for delimiter in _DELIMITERS if 2 * sum(delimiter in line for line in sample) > len(sample)), " "
    )
