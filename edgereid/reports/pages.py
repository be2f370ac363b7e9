"""Renders the Jinja templates of the HTML pages. Every value is escaped unless it is `Markup`."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.files import atomic_write

_HEAD_BYTES = 200  # contains the generator tag

TEMPLATES = Environment(
    loader=PackageLoader("edgereid.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["jpeg_url"] = lambda jpeg: f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
TEMPLATES.filters["thousands"] = "{:,}".format


def write_page(path: Path, template_name: str, **context: object) -> None:
    """Writes a page atomically, readable by its owner only. It streams, so `context` can hold generators."""
    with (
        atomic_write(path, private=True) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="\n") as page,
    ):
        page.writelines(TEMPLATES.get_template(template_name).generate(context))


def reject_unrelated_file(path: Path, generator: str, description: str) -> None:
    """Raises EdgeReidError if the file `path` has content, and is not a page of the command `generator`."""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and f'<meta name="generator" content="{generator}">'.encode() not in head:
            raise EdgeReidError(f"{path} already exists, and is not {description}. Choose another path.")
