"""A benchmark in a recipe, and those that are built in."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from .fields import Auto, CountOrZero, Section, Texts
from .source import FileFormat, HubConfig, SourceConfig

_NAME = r"\w[\w.-]{0,59}"
_ARC = {"path": "allenai/ai2_arc", "split": "test", "revision": "210d026faf9955653af8916fad021475a3f00453"}

BUILT_IN = {
    "lambada": HubConfig(
        path="EleutherAI/lambada_openai",
        config="default",
        split="test",
        revision="900124bf3b8235c6daf21033af9948b3f07346c4",
    ),
    "hellaswag": HubConfig(
        path="Rowan/hellaswag", split="validation", revision="218ec52e09a7e7462a5400043bb9a69a41d06b76"
    ),
    "arc_easy": HubConfig.model_validate(_ARC | {"config": "ARC-Easy"}),
    "arc_challenge": HubConfig.model_validate(_ARC | {"config": "ARC-Challenge"}),
    "piqa": HubConfig(path="baber/piqa", split="validation", revision="142f6d7367fd9877f0fb3b5734ea6a545f54cdd1"),
    "winogrande": HubConfig(
        path="allenai/winogrande",
        config="winogrande_xl",
        split="validation",
        revision="01e74176c63542e6b0bcb004dcdea22d94fb67b5",
    ),
    "blimp": HubConfig(  # each of its 67 paradigms is a configuration
        path="nyu-mll/blimp",
        data_files=["*/train-*.parquet"],
        split="train",
        revision="877fba0801ffb7cbd8c39c1ff314a46f053f6036",
    ),
}
"""The datasets and splits that lm-evaluation-harness scores under these names."""


def expand_short_form(text: str) -> dict[str, str]:
    """Return the keys that `NAME`, `NAME=FILE` or `FILE` stands for."""
    if named := re.fullmatch(rf"({_NAME})=(.+)", text, re.S):
        return {"name": named[1], "files": named[2]}
    if not re.search(r"[./*]", text):
        return {"name": text}
    stems = (re.sub(r"[^\w-]+", "-", part.partition(".")[0]).strip("-") for part in reversed(PurePath(text).parts))
    return {"name": next(filter(None, stems), "benchmark")[:60], "files": text}


class BenchmarkConfig(Section):
    """A set of [questions](evaluation.md#benchmarks). `NAME`, `FILE` and `NAME=FILE` are short for it."""

    name: str
    """Names it in metrics and reports. Without `files` or `hub`, it is that of a built-in benchmark."""
    files: Texts = []  # noqa: RUF012
    """A path, folder, glob or fsspec URL, or a list of them."""
    hub: HubConfig | None = None
    """A Hub dataset to read in place of `files`. Its `split` is by default `test`."""
    format: FileFormat | Auto = "auto"
    """As for a source."""
    encoding: str = "utf-8"
    """As for a source."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """As for a source."""
    quoting: bool | None = None
    """As for a source."""
    shots: Annotated[CountOrZero, Field(le=100)] = 0
    """How many other questions, with their answers, come before each one."""
    seed: CountOrZero = 0
    """Chooses the shots."""

    @field_validator("name")
    @classmethod
    def _names_a_metric(cls, name: str) -> str:
        if not re.fullmatch(_NAME, name):
            raise ValueError("should be up to 60 letters, digits, dots, dashes and underscores")
        return name

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if not (self.files or self.hub or self.name in BUILT_IN):
            raise ValueError(f"{self.name!r} is none of {', '.join(BUILT_IN)}; give its file, as {self.name}=FILE")
        self.source()
        return self

    def source(self) -> SourceConfig:
        """Return the source that reads its rows."""
        hub = self.hub or (None if self.files else BUILT_IN[self.name])
        keys = self.model_dump(include={"name", "files", "format", "encoding", "delimiter", "quoting"})
        return SourceConfig(**keys, hub=hub, split="test")


def _expanded(value: Any) -> Any:
    """Write out the short forms. One benchmark may stand for a list of one."""
    items = [value] if isinstance(value, str | PurePath | dict) else value
    if not isinstance(items, list):
        return items
    return [expand_short_form(str(item)) if isinstance(item, str | PurePath) else item for item in items]


def _named_once(benchmarks: list[BenchmarkConfig]) -> list[BenchmarkConfig]:
    names = [benchmark.name for benchmark in benchmarks]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two benchmarks are called {twice[0]!r}")
    return benchmarks


def with_scored_files(decontaminate: Any, scored: Any) -> Any:
    """Return an unvalidated `data.decontaminate` in which a bare name of `eval.benchmarks` stands for that entry."""
    entries = _expanded(decontaminate)
    candidates = _expanded(scored)
    if not (isinstance(entries, list) and isinstance(candidates, list)):
        return decontaminate
    named = [candidate for candidate in candidates if isinstance(candidate, dict)]

    def resolved(entry: Any) -> Any:
        same = next((candidate for candidate in named if entry == {"name": candidate.get("name")}), None)
        return {key: value for key, value in same.items() if key not in ("shots", "seed")} if same else entry

    return list(map(resolved, entries))


Benchmarks = Annotated[
    list[BenchmarkConfig], Field(max_length=100), BeforeValidator(_expanded), AfterValidator(_named_once)
]
