"""`batch`: the text of one training step."""

import textwrap
from argparse import Namespace

from ...storage.workspace import Workspace
from ...tasks.data.report import origin
from ...tasks.runs.inspect_batch import BatchReport, inspect_batch
from ..output import Show


def batch(args: Namespace, show: Show) -> None:
    """Show the text of one training step, and where each piece comes from."""
    report = inspect_batch(Workspace(args.workspace).existing_run(args.run), args.step)
    show(report, format_batch(report))


def format_batch(report: BatchReport) -> str:
    """Return a step's text, row by row, with the source, file and line of each piece."""
    lines = [f"{report.name}, step {report.step:,}. The loss leaves out what stands in ⟦brackets⟧."]
    for number, row in enumerate(report.rows, 1):
        for piece in row.pieces:
            text = "".join(span.text if span.learnt else f"⟦{span.text}⟧" for span in piece.spans)
            lines.append(f"\nrow {number}  {piece.source}  {origin(piece.file, piece.line, piece.address)}")
            lines.append(textwrap.indent(text, "  "))
    return "\n".join(lines)
