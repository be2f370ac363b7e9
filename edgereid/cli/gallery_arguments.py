"""Parses the arguments that the `gallery` commands share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import click

from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.gallery import Gallery, lock_repository
from edgereid_runtime.gallery.repository import PersonNotFoundError

gallery_argument = click.argument("location", metavar="GALLERY")  # a str, because Path would collapse a URL's //


@contextmanager
def open_gallery_without_model(location: str) -> Iterator[Gallery]:
    """Yields the gallery without a model, and adds the id syntax to the error for an unknown name of digits."""
    try:
        with Gallery(location) as gallery:
            yield gallery
    except PersonNotFoundError as error:
        if isinstance(error.person, str) and re.fullmatch(r"[0-9]+", error.person):
            raise EdgeReidError(f"{error} For the id, write id:{error.person}.") from None
        raise


def parse_person_id_or_name(gallery: Gallery, text: str) -> int | str:
    """Returns the id in `id:7`, or else the name. Bare digits are always a name, so a typo cannot select an id."""
    if not (match := re.fullmatch(r"id:([0-9]{1,18})", text)):
        return text
    name_owner_id = find_person_id(gallery, text)
    if name_owner_id is None:
        return int(match[1])
    if gallery.resolve(int(match[1])) not in (None, name_owner_id):
        raise EdgeReidError(
            f"{text} is one person's name and another's id. Rename the first, who is id:{name_owner_id}."
        )
    return text


def find_person_id(gallery: Gallery, person: int | str) -> int | None:
    """Returns the current id of the person with this id or name, or None if there is no such person."""
    with lock_repository(gallery) as repository:
        return repository.find_person_id(person)
