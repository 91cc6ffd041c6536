"""Benchmarks in reports: their scores as a table, and their overlap with the training text as sentences."""

from collections.abc import Mapping

from ....storage.formats.benchmark import PackedBenchmark

HEADINGS = ("benchmark", "questions", "accuracy", "normalised", "chance", "bits/byte")

LEGEND = (
    "± is one standard error, in points. Normalised divides each choice's log-likelihood by its characters.\n"
    "A question that is cut loses its start, and so first any shots, to fit the context."
)


def table_rows(metrics: Mapping[str, float], totals: Mapping[str, int]) -> list[list[str]]:
    """Return the cells under HEADINGS of each benchmark in the metrics. `totals` has their whole sizes, if known."""
    names = [key.split("/")[1] for key in metrics if key.startswith("bench/") and key.endswith("/accuracy")]
    return [_table_row(name, metrics, totals.get(name)) for name in names]


def _table_row(name: str, metrics: Mapping[str, float], total: int | None) -> list[str]:
    scores = {key.rpartition("/")[2]: value for key, value in metrics.items() if key.startswith(f"bench/{name}/")}
    questions = f"{scores['questions']:,.0f}" + (f" of {total:,}" if total and total > scores["questions"] else "")
    return [
        name + (f", {scores['shots']:.0f}-shot" if scores["shots"] else ""),
        questions + (f", {scores['cut']:,.0f} cut" if scores["cut"] else ""),
        f"{scores['accuracy']:.1%} ± {100 * scores['stderr']:.1f}",
        f"{scores['accuracy_norm']:.1%} ± {100 * scores['stderr_norm']:.1f}",
        f"{scores['chance']:.1%}",
        f"{scores['bits_per_byte']:.3f}",
    ]


def overlap_sentences(benchmarks: Mapping[str, PackedBenchmark]) -> list[str]:
    return [overlap_sentence(name, packed) for name, packed in benchmarks.items()]


def overlap_sentence(name: str, packed: PackedBenchmark) -> str:
    """Say what is known of a benchmark's questions in the training text."""
    questions = f"its {packed.questions:,} questions"
    if packed.decontaminated:
        finding = f"the sources' documents that have any of {questions} are dropped"
    elif packed.overlap is None:
        return f"{name}: the training text was not searched for {questions}, since its cleaned form is gone"
    elif not packed.overlap.questions:
        finding = f"none of {questions} is in the training text"
    else:
        such_as = "".join(f" such as {own.file}:{own.line} ({own.text[:70]!r})" for own in packed.overlap.examples[:1])
        finding = (
            f"{packed.overlap.questions:,} of {questions} share a passage with the training text, in "
            f"{packed.overlap.documents:,} document(s){such_as}. data.decontaminate would drop those"
        )
    unsought = f"; {packed.too_short:,} question(s) are too short to look for" if packed.too_short else ""
    return f"{name}: {finding}{unsought}"
