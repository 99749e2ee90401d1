"""Tables and progress bars. Results go to standard output, and progress to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from rich.progress import Progress

_URGENCY_STYLES = {"urgent": "bold red", "review": "yellow", "routine": "blue"}
_PIPE_WIDTH = 1000


def replace_control_characters(text: str) -> str:
    """Return `text` with U+FFFD for each character that a terminal would interpret."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def build_text_cell(text: str) -> Text:
    """Return a table cell that is neither parsed as markup nor truncated."""
    return Text(replace_control_characters(text), overflow="fold")


def build_urgency_cell(urgency: str) -> Text:
    return Text(urgency, _URGENCY_STYLES.get(urgency, ""))


def print_table(table: Table) -> None:
    """Print `table`. In a pipe, rows are not wrapped, so that grep finds them."""
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)


def create_progress_display() -> Progress:
    """Return progress bars that appear only on a terminal, and leave redirected stdout alone."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    return Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )


@contextmanager
def show_progress(title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show one progress bar, and yield a function that advances it by one."""
    with create_progress_display() as progress:
        task_id = progress.add_task(title, total=total)
        yield lambda: progress.advance(task_id)
