"""`prepare`: the data stage alone."""

from argparse import Namespace

from ...flows.results import PrepareResult
from ..arguments import load_recipe
from ..output import Show, overlap_lines, table


def prepare(args: Namespace, show: Show) -> None:
    """Run the data stage, and show its report."""
    recipe = load_recipe(args)
    from ...flows import api

    result = api.prepare(recipe, args.workspace, rebuild=args.rebuild)
    show(result, format_data_report(result))


def format_data_report(result: PrepareResult) -> str:
    """Return each source's counts, examples of its dropped documents, and the tokenizer's size."""
    from ...tasks.data.report import HEADINGS, drop_counts, origin, remarks, table_row
    from ...tasks.data.task_formats.base import EXPLAINED_REASONS

    sources = result["sources"]
    lines = [table([HEADINGS, *(table_row(name, source) for name, source in sources.items())], right=range(1, 8))]
    lines += [remark for name, source in sources.items() for remark in remarks(name, source)]
    for name, source in sources.items():
        for reason, count in drop_counts(source).items():
            lines.append(f"\n{name}: {count} dropped as {reason}")
            for example in source["examples"].get(reason, []):
                text = example["text"] if reason in EXPLAINED_REASONS else example["text"][:70]
                lines.append(f"  {origin(example)}  {text!r}")
    if result["benchmarks"]:
        lines += ["", *overlap_lines(result["benchmarks"])]
    lines += [f"\ntokenizer: {result['vocab_size']:,} tokens, in {result['tokenizer']}", f"report: {result['report']}"]
    return "\n".join(lines)
