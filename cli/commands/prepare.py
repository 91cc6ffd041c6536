"""`prepare`: the data stage alone."""

from argparse import Namespace

from ...flows import api
from ...storage.formats.dataset import Dataset
from ...storage.workspace import Workspace
from ...tasks.data import report
from ...tasks.data.prepare import PrepareResult
from ...tasks.data.task_formats.base import EXPLAINED_REASONS
from ..output import Show, table


def prepare(args: Namespace, show: Show) -> None:
    """Run the data stage, and show its report."""
    result = PrepareResult(**api.prepare(args.recipe, args.workspace, args.set, rebuild=args.rebuild))
    dataset = Workspace(args.workspace).load_dataset(result.dataset)
    assert dataset is not None
    paths = [f"tokenizer: {result.vocab_size:,} tokens, in {result.tokenizer}", f"report: {result.report}"]
    show(result, "\n".join([*_report_lines(dataset), "", *paths]))


def _report_lines(dataset: Dataset) -> list[str]:
    """Return each source's counts and remarks, examples of its dropped documents, and the benchmarks' overlap."""
    lines = [table([report.HEADINGS, *report.table_rows(dataset)], right=range(1, len(report.HEADINGS)))]
    for name, source in dataset.sources.items():
        lines += report.remarks(name, source)
    for name, source in dataset.sources.items():
        for reason, count in report.drop_counts(source).items():
            lines.append(f"\n{name}: {count} dropped as {reason}")
            for example in source.examples.get(reason, []):
                text = example.text if reason in EXPLAINED_REASONS else example.text[:70]
                lines.append(f"  {report.origin(example.file, example.line, example.address)}  {text!r}")
    if overlaps := report.benchmark_sentences(dataset):
        lines += ["", *overlaps]
    return lines
