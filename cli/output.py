"""What all commands print with: the log's handler, and tables."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence

from pydantic import BaseModel
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..tasks import progress
from ..tasks.data.benchmarks import report as benchmark_report
from ..tasks.progress import console

log = logging.getLogger("lmkiln")

Show = Callable[[BaseModel | Mapping[str, object], str], None]
"""Takes a result as a record and as text, and prints the one that the user asked for."""

_PREFIX_AND_STYLE = {logging.WARNING: ("warning: ", "yellow"), logging.ERROR: ("error: ", "red")}


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that a corpus or a model cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class _ConsoleHandler(logging.Handler):
    """Prints log records on standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = _PREFIX_AND_STYLE.get(record.levelno, ("", None))
        try:
            console.print(printable(prefix + record.getMessage()).rstrip(), style=style, soft_wrap=True)
        except OSError:  # the terminal is gone, and the run goes on
            return


def log_to_terminal() -> None:
    """Send lmkiln's log, from INFO up, to standard error and not to the root logger."""
    handler = _ConsoleHandler()
    handler.addFilter(progress.is_shown)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Return the rows in columns that align in a terminal. `right` has the indexes of the right-aligned ones."""
    grid = Table.grid(padding=(0, 2))
    for index in range(len(rows[0]) if rows else 0):
        grid.add_column(justify="right" if index in right else "left")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    page = Console(width=10**6, color_system=None, force_jupyter=False)  # so wide that nothing is wrapped
    with page.capture() as captured:
        page.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().split("\n")).rstrip("\n")


def benchmark_table(metrics: Mapping[str, float], totals: Mapping[str, int]) -> str:
    """Return the scores of the benchmarks among the metrics, or nothing. `totals` has their numbers of questions."""
    rows = benchmark_report.table_rows(metrics, totals)
    return f"{table([benchmark_report.HEADINGS, *rows], right=range(1, 6))}\n{benchmark_report.LEGEND}" if rows else ""
