"""A trained model, ready for use: what `lmkiln.load` returns."""

import copy
import json
import logging
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from ..errors import InputError
from ..recipes.data import TokenizerConfig
from ..recipes.fields import JsonDict, explain
from ..recipes.model import ModelConfig, PretrainedConfig
from ..recipes.training import ComputeConfig, Precision, SamplingConfig
from ..storage.formats import manifest, pretrained_tokenizer, tokenizer
from ..storage.formats.dataset import Split
from ..storage.formats.export import ExportManifest, WeightsRef, is_export
from ..storage.formats.tokenizer import TextTokenizer
from ..storage.run.attempts import ExecutionConfig
from ..storage.run.checkpoints import CheckpointManifest
from ..storage.run.folder import Run
from ..storage.store import Store
from ..storage.workspace import Workspace
from .chat import messages
from .chat.conversation import Conversation, Message
from .distributed import checkpoint as checkpoint_io
from .distributed.context import DistContext
from .distributed.machines import gpu_has_bf16
from .distributed.parallel_model import DTYPES, ParallelModel
from .hf import base_model, convert
from .hf.base_model import is_transformers_model, max_positions
from .models import build_model
from .models.loading import Loading
from .objectives.base import never_stop
from .objectives.benchmark import Answers, Benchmark
from .objectives.registry import OBJECTIVES
from .objectives.scorer import Scorer
from .objectives.translation import SEARCH_BATCH_SIZE, TranslationObjective

log = logging.getLogger(__name__)

_MAX_FOREIGN_CONTEXT = 4096  # for a model that lmkiln did not train; longer windows are costly to score
_SCORED_TOKENS = 4096  # in one forward pass
Tools = Sequence[JsonDict] | None


def _read_prompt(prompt: Any, tools: Tools) -> Conversation:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        return Conversation(
            messages.read_messages(list(turns) if isinstance(turns, tuple) else turns, set(), any_role=True),
            messages.read_tools(list(tools) if isinstance(tools, tuple) else tools) if tools else None,
        )
    except messages.Malformed as error:
        raise InputError(f"give a text, or a list of turns with `role` and `content`: {error}") from None


def sampling_config(settings: JsonDict) -> SamplingConfig:
    try:
        return SamplingConfig(**settings)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def check_prompt(prompt: object) -> None:
    try:
        json.dumps(prompt, ensure_ascii=False, default=str).encode()
    except UnicodeError:
        raise InputError("the prompt is not valid Unicode text") from None


class TrainedModel:
    """A model with its tokenizer and its task, on one device. Make one with a `from_…` method."""

    def __init__(
        self, metadata: ExportManifest, tokenizer_dir: Path, base_dir: Path | None, device: str, precision: Precision
    ) -> None:
        """Allocate the model that `metadata` describes. Only a pretrained one gets weights here, from `base_dir`."""
        self.metadata = metadata
        self.tokenizer_dir = tokenizer_dir
        self.base_dir = base_dir
        self.run: Run | None = None  # set if the weights come from a checkpoint
        self._original: TrainedModel | None = None
        self.config: ModelConfig = TypeAdapter(ModelConfig).validate_python(metadata.model)
        self.tokenizer = TextTokenizer(tokenizer_dir)
        self.objective = OBJECTIVES[metadata.task](self.config, self.tokenizer, metadata.start_token, metadata.beam)
        dist = DistContext(torch.device(device))
        model = build_model(self.config, base_dir, Loading(dist.device, DTYPES[precision], "inference"))
        if not isinstance(self.config, PretrainedConfig):
            model.to(DTYPES[precision])  # while it has no memory, so that autocast need make no copy of the weights
        one_rank = ExecutionConfig(
            device="cpu", ranks=1, strategy="ddp", precision=precision, micro_batch_size=1, threads=1
        )
        self.parallel = ParallelModel(model.eval(), dist, one_rank)
        self.scorer = Scorer(self.parallel, max(1, _SCORED_TOKENS // self.config.context), never_stop)

    @classmethod
    def from_run(
        cls, run: Run, checkpoint: str = "latest", device: str = "cpu", precision: Precision = "fp32"
    ) -> "TrainedModel":
        """Load a run's `latest` checkpoint, its `best`, or a step's."""
        folder = run.checkpoints.choose(checkpoint)
        model = cls._shaped_like(run, manifest.require(folder, CheckpointManifest).step, device, precision)
        checkpoint_io.load(folder, model.parallel.model_state())
        return model

    @classmethod
    def from_init_model(cls, run: Run, device: str) -> "TrainedModel":
        """Load the model that a run started from, with the run's own tokenizer and task. New adapters add nothing."""
        model = cls._shaped_like(run, 0, device, "fp32")
        if not isinstance(model.config, PretrainedConfig):
            convert.load_weights(run.fetch_init_model(), model.parallel)
        return model

    @classmethod
    def _shaped_like(cls, run: Run, step: int, device: str, precision: Precision) -> "TrainedModel":
        """Allocate a run's model. Only a pretrained base has its weights yet."""
        recipe = run.recipe()
        metadata = ExportManifest(
            run=WeightsRef(name=run.name, uid=run.manifest.uid, step=step),
            task=recipe.task,
            model=recipe.model.model_dump() | {"init_from": None},
            start_token=OBJECTIVES[recipe.task].find_start_token(recipe, TextTokenizer(run.fetch_tokenizer())),
            beam=recipe.eval.beam,
            base=run.manifest.base,
        )
        model = cls(metadata, run.fetch_tokenizer(), run.fetch_init_model(), device, precision)
        model.run = run
        return model

    @classmethod
    def from_export(
        cls, folder: Path, device: str = "cpu", precision: Precision = "fp32", base: Path | None = None
    ) -> "TrainedModel":
        """Verify and load an exported folder. `base` is the folder of the adapters' base model, if that has moved."""
        if corruption := manifest.find_corruption(folder):
            is_in_run = Run.at(folder.absolute().parent).exists()
            advice = ". To make it again, delete that folder and `lmkiln run` the run" if is_in_run else ""
            raise InputError(f"{folder}: {corruption}{advice}")
        metadata = manifest.require(folder, ExportManifest)
        if metadata.base and base_model.ADAPTER_CONFIG in metadata.files:
            import peft

            model = cls(metadata, folder, base_model.find_base(folder, metadata.base, base), device, precision)
            peft.set_peft_model_state_dict(model.parallel.model.inner, peft.load_peft_weights(str(folder), device))
            return model
        model = cls(metadata, folder, folder, device, precision)
        if not isinstance(model.config, PretrainedConfig):
            convert.load_weights(folder, model.parallel)
        return model

    @classmethod
    def from_transformers(cls, folder: Path, device: str = "cpu", precision: Precision = "fp32") -> "TrainedModel":
        """Load a causal model that lmkiln did not make. It replies if it has a chat template, and else continues."""
        paths = pretrained_tokenizer.files_in(folder)
        if tokenizer.MODEL_FILE not in paths or not any(folder.glob("model*.safetensors")):
            raise InputError(f"{folder} needs a {tokenizer.MODEL_FILE} and a model.safetensors")
        backend, special = pretrained_tokenizer.load(TokenizerConfig(kind="pretrained", path=str(folder)), paths)
        template = pretrained_tokenizer.read_chat_template(paths)
        tokenizer_dir = tempfile.TemporaryDirectory()
        tokenizer.save(Path(tokenizer_dir.name), backend, special, template)
        adds_bos = tokenizer.adds_token(backend, special.get("bos"))
        context = min(max_positions(folder) or _MAX_FOREIGN_CONTEXT, _MAX_FOREIGN_CONTEXT)
        metadata = ExportManifest(
            run=WeightsRef(name=folder.resolve().name, uid="", step=0),
            task="sft" if template else "lm",
            model=PretrainedConfig(path=str(folder), context=context).model_dump(),
            start_token=backend.get_vocab()[special["bos" if adds_bos else "eos"]],
            beam=1,
            base=None,
        )
        model = cls(metadata, Path(tokenizer_dir.name), folder, device, precision)
        weakref.finalize(model, tokenizer_dir.cleanup)
        return model

    def for_task(self, task: str) -> "TrainedModel":
        """Return the same weights under another task's objective, such as a chat model that scores plain text."""
        other = copy.copy(self)
        other._original = self  # keeps it alive, since it may own the tokenizer's temporary folder
        other.metadata = self.metadata.model_copy(update={"task": task})
        other.objective = OBJECTIVES[task](self.config, self.tokenizer, self.metadata.start_token, self.metadata.beam)
        return other

    def encode(self, text: str) -> list[int]:
        """Return the text's token ids, with no start or end token."""
        return self.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, with special tokens spelt out."""
        return self.tokenizer.decode(list(ids))

    @torch.no_grad()
    def logits(self, ids: Sequence[int], source: Sequence[int] | None = None) -> Tensor:
        """Return the next token's logits at each position, (T, V) on CPU. A translation model needs `source` too."""
        if (source is None) == isinstance(self.objective, TranslationObjective):
            raise InputError("`source` is for a translation model, which needs it")
        rows = {"tokens": ids} | ({} if source is None else {"source": source})
        inputs = {name: torch.tensor([list(row)], device=self.parallel.dist.device) for name, row in rows.items()}
        logits: Tensor = self.parallel(**inputs)
        return logits[0].cpu()

    @overload
    def generate(self, prompt: str | Sequence[Message], *, tools: Tools = None, **sampling: Any) -> str: ...
    @overload
    def generate(
        self, prompt: Sequence[str | Sequence[Message]], *, tools: Tools = None, **sampling: Any
    ) -> list[str]: ...

    @torch.no_grad()
    def generate(self, prompt: Any, *, tools: Tools = None, **sampling: Any) -> str | list[str]:
        """Return what follows a text, or the reply to a message or to a list of turns. A list of those gives a list.

        `tools` are the JSON schemas of the functions that a chat model may call. The other keywords are the keys of
        the recipe's `eval.sampling`.
        """
        if isinstance(prompt, list | tuple) and not any(isinstance(item, dict) for item in prompt):
            return [self.generate(item, tools=tools, **sampling) for item in prompt]
        if tools or not isinstance(prompt, str):
            prompt = _read_prompt(prompt, tools)
        check_prompt(prompt)
        return self.objective.respond(self.parallel, prompt, sampling_config(sampling), never_stop)

    def translate(
        self, lines: Sequence[str], *, beam: int | None = None, batch_size: int = SEARCH_BATCH_SIZE
    ) -> list[str]:
        """Return a translation for each line. The beam is by default the recipe's."""
        if not isinstance(self.objective, TranslationObjective):
            raise InputError(f"{self.metadata.run.name} was not trained to translate; use `generate`")
        if isinstance(lines, str) or batch_size < 1 or not (beam is None or 1 <= beam <= 256):
            raise InputError("give a list of lines, a batch size above 0, and a beam from 1 to 256")
        sources = [self.encode(line.strip()) for line in lines]
        return self.objective.translate(self.scorer, sources, beam or self.objective.beam, batch_size)

    @torch.no_grad()
    def evaluate(self, splits: dict[str, Split], store: Store, max_tokens: int) -> dict[str, float]:
        """Return the `val/` metrics on each source's split, whose shards are in `store`."""
        return self.objective.evaluate(self.scorer, self.objective.eval_sets(splits, store, max_tokens))

    def answer(self, benchmark: Benchmark, limit: int | None) -> Answers:
        """Score a benchmark, or a fixed part of it of `limit` questions."""
        return benchmark.answer(benchmark.sample(limit), self.scorer, self.objective)


def default_device(compute: ComputeConfig) -> str:
    """Return `cuda` if there is a GPU and the recipe does not rule it out, else `cpu`."""
    return "cuda" if compute.device != "cpu" and torch.cuda.is_available() else "cpu"


def load(
    run: str | os.PathLike[str],
    workspace: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    base: str | os.PathLike[str] | None = None,
) -> TrainedModel:
    """Load an export, a transformers folder, or a run by its name: at its `latest` checkpoint, `best`, or a step.

    A finished run gives its export, unless a checkpoint is named. `base` is the folder with the base model of
    exported adapters, if it has moved. The `precision` is by default bf16 on a GPU that has it, and else fp32.
    """
    device = device or default_device(ComputeConfig())
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f"torch {torch.__version__} finds no GPU here")
    precision = precision or ("bf16" if device.startswith("cuda") and gpu_has_bf16() else "fp32")
    if precision not in DTYPES:
        raise InputError(f"precision: give one of {', '.join(DTYPES)}")
    if "://" in str(run):
        raise InputError("a model is not named by a URL: give its run's name, and the bucket as the workspace")
    folder = Path(run)
    runs = Workspace(workspace)
    names_a_run = str(run) == folder.name and runs.run(str(run)).exists()
    if not names_a_run and folder.is_dir():
        owner = Run.at(folder.resolve().parent)
        owner.store.fetch(f"{owner.key}/{folder.name}")  # a bucket's working copy may hold only the manifest
        is_foreign = is_transformers_model(folder) and not (folder / manifest.NAME).exists()
        if not is_foreign and not is_export(folder):
            raise InputError(f"{run} is neither a run's name nor an export: it has no valid {manifest.NAME} of one")
        if checkpoint is not None:
            raise InputError(f"{run} is an export, which has no checkpoints to choose from; name the run")
        if is_foreign:
            return TrainedModel.from_transformers(folder, device, precision)
        return TrainedModel.from_export(folder, device, precision, Path(base) if base else None)
    named = runs.existing_run(str(run))
    if named.is_declined() and not (named.is_finished() or named.checkpoints.steps()):
        raise InputError(f"{named.name} was declined, and has kept no weights. Use {named.model_name}@champion")
    if (champion := runs.champion(named.model_name)) and champion.name != named.name:
        log.warning("%s is not the champion. That is %s, or %s@champion", named.name, champion.name, named.model_name)
    if checkpoint is None and named.is_finished():
        return TrainedModel.from_export(named.fetch_export(), device, precision)
    return TrainedModel.from_run(named, "latest" if checkpoint is None else str(checkpoint), device, precision)
