"""Shows progress bars on stderr, if that is a terminal."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

Item = TypeVar("Item")


def track_progress(
    items: Iterable[Item], description: str, total: int | None = None, hidden: bool = False
) -> Generator[Item, None, None]:
    """Yields `items` and shows a progress bar. Bars can nest, as for an evaluation during training."""
    if hidden or not sys.stderr.isatty():
        yield from items
        return
    with _show_bar(description) as (display, task):
        yield from display.track(items, total, task_id=task)


@contextmanager
def show_phase_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Shows one progress bar, and yields a callback `(phase, completed_steps, total_steps)` that updates it."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.markup import escape

    with _show_bar("Starting") as (display, task):
        yield lambda phase, completed, total: display.update(
            task, description=escape(phase), completed=completed, total=total
        )


@contextmanager
def _show_bar(description: str) -> Iterator[tuple["Progress", "TaskID"]]:
    display = _get_progress_display()
    task = display.add_task(description, total=None)
    display.start()
    try:
        yield display, task
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()


@cache
def _get_progress_display() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, speed_estimate_period=300)
