"""The whole recipe, and the checks that span its sections."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, TypeAdapter, ValidationError, field_validator, model_validator

from ..errors import InputError
from . import syntax, urls
from .benchmarks import with_scored_files
from .data import ROLE_TOKENS, DataConfig, TokenizerConfig
from .fields import CountOrZero, JsonDict, Section, explain
from .model import GPTConfig, ModelConfig, PretrainedConfig
from .source import SourceConfig
from .stages import StageConfig
from .tasks import TASKS, TaskName, TaskSpec
from .training import CheckpointConfig, ComputeConfig, EvalConfig, RefreshConfig, TrackingConfig, TrainConfig

EXPERIMENT = ("task", "seed", "data", "tokenizer", "model", "train")
"""The sections that may not change between attempts of one run."""

_ANY_VALUE: TypeAdapter[Any] = TypeAdapter(Any)


class Recipe(Section):
    """Everything that makes a run. `name` and one source are enough."""

    name: str
    """Names the run's folder and the registered model."""
    task: TaskName = "lm"
    """What the model learns: to continue text, to reply, to prefer the better of two replies, or to translate."""
    seed: CountOrZero = 0
    """Seeds the initial weights, the order of the data and dropout."""
    data: DataConfig
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = GPTConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    compute: ComputeConfig = ComputeConfig()
    refresh: RefreshConfig = RefreshConfig()
    then: Annotated[list[StageConfig], Field(max_length=20)] = []  # noqa: RUF012

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _code_folder: Path | None = PrivateAttr(default=None)

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        if not re.fullmatch(r"(?![.\s-])[^/\\:%\x00-\x1f]+(?<!\s)", name) or len(name.encode()) > 200:
            raise ValueError("should be up to 200 bytes without / \\ : or %, and not start with a dot or a dash")
        return name

    @model_validator(mode="before")
    @classmethod
    def _default_model_kind(cls, tree: Any) -> Any:
        """Fill in `model.kind` for a task whose default is not the schema's."""
        task = TASKS.get(str(tree.get("task"))) if isinstance(tree, dict) else None
        if task is None or task.defaults.model_kind == GPTConfig().kind:
            return tree
        model = tree.get("model") or {}
        return tree | {"model": {"kind": task.defaults.model_kind} | model} if isinstance(model, dict) else tree

    @model_validator(mode="before")
    @classmethod
    def _decontaminate_by_name(cls, tree: Any) -> Any:
        data, evaluation = (tree.get(name) if isinstance(tree, dict) else None for name in ("data", "eval"))
        if not (isinstance(data, dict) and isinstance(evaluation, dict) and "decontaminate" in data):
            return tree
        entries = with_scored_files(data["decontaminate"], evaluation.get("benchmarks"))
        return tree | {"data": data | {"decontaminate": entries}}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Refuse settings that contradict each other, or that would have no effect."""
        _check_task_keys(self)
        _check_model_kind(self)
        for source in self.data.sources:
            if self.task == "translation" and source.source is None:
                raise ValueError(f"data.sources.{source.name}: give `source` and `target`: two files, or two columns")
            if source.split == "test" and not self.task_spec.has_test_split:
                raise ValueError(
                    f"data.sources.{source.name}: `task: {self.task}` has no test; use `split: validation`"
                )
        trains_tokenizer = "kind" in self.tokenizer.model_fields_set and self.tokenizer.kind != "pretrained"
        if isinstance(self.model, PretrainedConfig) and trains_tokenizer:
            raise ValueError("tokenizer.kind: a pretrained model needs its own tokenizer; leave this key out")
        stage_names = [stage.name for stage in self.then]
        if twice := [name for name in stage_names if stage_names.count(name) > 1]:
            raise ValueError(f"then: two stages are called {twice[0]!r}")
        if taken := [name for name in stage_names if re.sub(r"-\d+$", "", name) in set(stage_names) - {name}]:
            raise ValueError(f"then: a refresh gives a stage the name {taken[0]!r}; call this one something else")
        if self.compute.attention == "flash" and not isinstance(self.model, GPTConfig):
            raise ValueError("compute.attention: `flash` is for `model.kind: gpt`")
        if self.train.optimizer.embedding_decay not in ("auto", 0) and self.optimizer_kind != "muon":
            raise ValueError(
                "train.optimizer.embedding_decay is for Muon; under AdamW, `weight_decay` covers all matrices"
            )
        return self

    @property
    def task_spec(self) -> TaskSpec:
        return TASKS[self.task]

    def experiment(self, *, only_written: bool = False) -> JsonDict:
        """Return the sections that a run pins, by dotted key. `only_written` leaves out the defaults."""
        return syntax.flatten(self.model_dump(mode="json", include=set(EXPERIMENT), exclude_unset=only_written))

    def later_stages(self) -> list["Recipe"]:
        """Return the recipes of `then`. Each starts from the run that has the name of the recipe before it."""
        tree = self.written()
        stages = []
        for stage in self.then:
            tree = stage.after(tree, f"{self.name}.{stage.name}")
            recipe = Recipe.checked(tree, origin=f"then.{stage.name}")
            stages.append(recipe.moved_to(self._folder, self._code_folder))
        return stages

    def stages(self) -> list["Recipe"]:
        """Return this recipe, and those of its later stages."""
        return [self, *self.later_stages()]

    @property
    def starts_from_scratch(self) -> bool:
        """Whether its model begins with random weights."""
        return not (self.model.init_from or isinstance(self.model, PretrainedConfig))

    @property
    def row_length(self) -> int:
        """The most tokens in a row of a batch."""
        return self.task_spec.texts_per_sample * self.model.context

    @property
    def input_sources(self) -> list[SourceConfig]:
        """All that the data stage reads: the sources, the classifiers' examples and the benchmarks."""
        examples = filter(None, (source.like_source() for source in self.data.sources))
        benchmarks = (config.source() for config in (*self.data.decontaminate, *self.eval.benchmarks))
        return [*self.data.sources, *examples, *benchmarks]

    def fit_to_store(self, *earlier: "Recipe") -> Self:
        """Return this recipe, unless one of its URLs has a value in its query. Those of `earlier` are let through.

        The schema itself allows such a URL, since stored runs may have one.
        """
        for location in sorted(self._locations().difference(*(own._locations() for own in earlier))):
            urls.require_no_query_values(location)
        return self

    def _locations(self) -> set[str]:
        return {location for stage in self.stages() for source in stage.input_sources for location in source.locations}

    @property
    def optimizer_kind(self) -> str:
        """`train.optimizer.kind`, with `auto` resolved: Muon for a transformer that starts from scratch."""
        if self.train.optimizer.kind != "auto":
            return self.train.optimizer.kind
        return "muon" if self.model.kind in ("gpt", "seq2seq") and not self.model.init_from else "adamw"

    @property
    def tokenizer_in_use(self) -> TokenizerConfig:
        """The `tokenizer` section, with the defaults that a pretrained model, the task or a later stage implies."""
        if isinstance(self.model, PretrainedConfig) and self.tokenizer.path is None:
            return self.tokenizer.replace(kind="pretrained", path=self.model.path)
        config = self.tokenizer
        vocab_size = self.task_spec.defaults.vocab_size
        if vocab_size and "vocab_size" not in config.model_fields_set:
            config = config.replace(vocab_size=vocab_size)
        chats_later = any(TASKS[stage.task].is_chat for stage in self.then if stage.task)
        needs_roles = chats_later and not self.task_spec.is_chat and config.chat_template in (None, "builtin")
        if self.starts_from_scratch and needs_roles:
            config = config.replace(add_tokens=list(dict.fromkeys(ROLE_TOKENS + config.add_tokens)))
        return config

    @classmethod
    def load(cls, path: str | PathLike[str], overrides: Sequence[str] = ()) -> Self:
        """Read a recipe file. Each override is `key=value`, as for `--set`."""
        return cls.checked(syntax.read(Path(path)), overrides, Path(path).resolve().parent, origin=str(path))

    def with_overrides(self, overrides: Sequence[str]) -> Self:
        """Return a copy with each of a user's `key=value` applied."""
        changed = self.checked(self.written(), overrides, origin=self.name).fit_to_store(self)
        return changed.moved_to(self._folder, self._code_folder)

    def with_values(self, values: Mapping[str, object]) -> Self:
        """Return a validated copy with these dotted keys set. A value may be a section, or a list of sections."""
        tree = self.written()
        for key, value in values.items():
            syntax.assign(tree, key, _ANY_VALUE.dump_python(value, mode="json", exclude_unset=True))
        return self.checked(tree, origin=self.name).moved_to(self._folder, self._code_folder)

    @classmethod
    def checked(cls, tree: JsonDict, overrides: Sequence[str] = (), folder: Path | None = None, *, origin: str) -> Self:
        """Validate nested dicts as a recipe. All faults become one InputError that starts with `origin`."""
        for override in overrides:
            syntax.override(tree, override)
        syntax.require_unicode(tree, origin)
        try:
            recipe = cls.model_validate(tree)
        except ValidationError as error:
            raise InputError(f"{origin}: {explain(error)}") from None
        recipe._folder = folder or Path.cwd()
        recipe.later_stages()
        return recipe

    @property
    def folder(self) -> Path:
        """What the recipe's paths are relative to: its file's folder, or else the working directory."""
        return self._folder

    @property
    def code_folder(self) -> Path:
        """Where the modules of the user's filters are: in `folder`, unless `deploy` has copied them."""
        return self._code_folder or self._folder

    def moved_to(self, folder: Path, code_folder: Path | None = None) -> Self:
        """Return a copy whose paths are relative to another folder."""
        moved = self.model_copy()
        moved._folder = folder
        moved._code_folder = code_folder
        return moved

    def locate(self, path: str) -> Path:
        """Resolve a path that is written in this recipe."""
        return self._folder / Path(path).expanduser()


def _check_task_keys(recipe: Recipe) -> None:
    """Refuse a key of another task, unless it has its default value."""
    sections = {name: getattr(recipe, name) for name in ("data", "model", "train", "eval", "checkpoint")}
    sections |= {f"data.sources.{source.name}": source for source in recipe.data.sources}
    for prefix, section in sections.items():
        for key, field in type(section).model_fields.items():
            owners = [name for name, task in TASKS.items() if key in task.keys]
            if owners and recipe.task not in owners and getattr(section, key) != field.default:
                raise ValueError(f"{prefix}.{key} is for `task: {'` or `'.join(owners)}`, not `{recipe.task}`")


def _check_model_kind(recipe: Recipe) -> None:
    """Refuse a model that the task cannot train, and name the task and the model that go together."""
    kinds = recipe.task_spec.model_kinds
    if recipe.model.kind in kinds:
        return
    kind = min(kinds) if len(kinds) == 1 else recipe.model.kind
    task = next(name for name, spec in TASKS.items() if kind in spec.model_kinds)
    raise ValueError(f"`task: {task}` and `model.kind: {kind}` go together")
