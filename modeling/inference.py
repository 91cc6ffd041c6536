"""A trained model, ready for use: what `lmkiln.load` returns, and what a registered model runs."""

import copy
import json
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
from ..storage.formats.export import CARD, ExportManifest, WeightsRef, is_export
from ..storage.formats.interface import Interface, max_positions
from ..storage.formats.tokenizer import TextTokenizer
from ..storage.run.attempts import ExecutionConfig
from ..storage.run.checkpoints import CheckpointManifest
from ..storage.run.folder import Run
from ..storage.store import Store
from .chat import messages
from .chat.conversation import Conversation, Message
from .common import derive_seed
from .distributed import checkpoint as checkpoint_io
from .distributed.context import DistContext
from .distributed.machines import gpu_has_bf16
from .distributed.parallel_model import DTYPES, ParallelModel
from .hf import base_model, convert
from .models import build_model
from .models.loading import Loading
from .objectives.base import Objective, Response, never_stop
from .objectives.benchmark import Answers, Benchmark
from .objectives.registry import OBJECTIVES
from .objectives.scorer import Scorer
from .objectives.translation import SEARCH_BATCH_SIZE, TranslationObjective

_MAX_FOREIGN_CONTEXT = 4096  # for a model that lmkiln did not train; longer windows are costly to score
_SCORED_TOKENS = 4096  # in one forward pass
Tools = Sequence[JsonDict] | None


def read_prompt(prompt: Any, tools: Tools) -> Conversation:
    """Return a user's message, or a list of turns, as a conversation."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        return Conversation(
            messages.read_messages(list(turns) if isinstance(turns, tuple) else turns, set(), any_role=True),
            messages.read_tools(list(tools) if isinstance(tools, tuple) else tools) if tools else None,
        )
    except messages.Malformed as error:
        raise InputError(f"give a text, or a list of turns with `role` and `content`: {error}") from None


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
        self.run: Run | None = None  # set if the weights come from its checkpoint or its export
        self._original: TrainedModel | None = None
        self.config: ModelConfig = TypeAdapter(ModelConfig).validate_python(metadata.model)
        self.tokenizer = TextTokenizer(tokenizer_dir)
        self.objective = self._objective_for(metadata.task)
        dist = DistContext(torch.device(device))
        model = build_model(self.config, base_dir, Loading(dist.device, DTYPES[precision], "inference", tokenizer_dir))
        if not isinstance(self.config, PretrainedConfig):
            model.to(DTYPES[precision])  # while it has no memory, so that autocast need make no copy of the weights
        one_rank = ExecutionConfig(
            device="cpu", ranks=1, strategy="ddp", precision=precision, micro_batch_size=1, threads=1
        )
        self.parallel = ParallelModel(model.eval(), dist, one_rank)
        self.scorer = Scorer(self.parallel, max(1, _SCORED_TOKENS // self.config.context), never_stop)

    def _objective_for(self, task: str) -> Objective:
        inherited = Interface.read(self.base_dir)
        return OBJECTIVES[task](self.config, self.tokenizer, self.metadata.start_token, self.metadata.beam, inherited)

    @property
    def interface(self) -> Interface:
        return self.objective.interface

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
            system_prompt=run.manifest.system_prompt,
        )
        model = cls(metadata, run.fetch_tokenizer(), run.fetch_base(), device, precision)
        model.run = run
        return model

    @classmethod
    def from_export(
        cls, folder: Path, device: str = "cpu", precision: Precision = "fp32", base: Path | None = None
    ) -> "TrainedModel":
        """Verify and load an exported folder. `base` is the folder of the adapters' base model, if that has moved."""
        if corruption := manifest.find_corruption(folder, editable=CARD):
            run = Run.at(folder.absolute().parent)
            advice = f". {run.export_way_out}" if run.exists() else ""
            raise InputError(f"{folder}: {corruption}{advice}")
        metadata = manifest.require(folder, ExportManifest)
        if metadata.base and base_model.ADAPTER_CONFIG in metadata.files:
            model = cls(metadata, folder, base_model.find_base(folder, metadata.base, base), device, precision)
            import peft  # building the model has imported it, after bitsandbytes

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
        other.objective = self._objective_for(task)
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

    def generate(self, prompt: Any, *, tools: Tools = None, **sampling: Any) -> str | list[str]:
        """Return what follows a text, or the reply to a message or to a list of turns. A list of those gives a list.

        `tools` are the JSON schemas of the functions that a chat model may call. The other keywords are the keys of
        the recipe's `eval.sampling`. Each prompt of a list gets random numbers of its own, which follow from the seed.
        """
        if isinstance(prompt, list | tuple) and not any(isinstance(item, dict) for item in prompt):
            return [response.text for response in self.respond(prompt, tools, sampling)]
        return self.respond([prompt], tools, sampling)[0].text

    def sampling(self, settings: JsonDict) -> SamplingConfig:
        """Return these settings, with the model's own defaults for the others, and lmkiln's for what is left."""
        try:
            return SamplingConfig(**self.interface.sampling | settings)
        except ValidationError as error:
            raise InputError(explain(error)) from None

    @torch.no_grad()
    def respond(self, prompts: Sequence[Any], tools: Tools, settings: JsonDict) -> list[Response]:
        """Return the response to each text or list of turns, with its tokens."""
        sampling = self.sampling(settings)
        responses = []
        for row, given in enumerate(prompts):
            prompt = read_prompt(given, tools) if tools or not isinstance(given, str) else given
            check_prompt(prompt)
            seeded = sampling.replace(seed=derive_seed(sampling.seed, row)) if row else sampling
            responses.append(self.objective.respond(self.parallel, prompt, seeded, never_stop))
        return responses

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


def placement(device: str | None, precision: Precision | None, folder: Path | None = None) -> tuple[str, Precision]:
    """Return the device and the precision for inference: by default a GPU, and bf16 if that has it.

    The export in `folder` stays in fp32 if bf16 was found to round away what it has learnt.
    """
    device = device or default_device(ComputeConfig())
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f"torch {torch.__version__} finds no GPU here")
    fidelity = manifest.require(folder, ExportManifest).fidelity if folder and is_export(folder) else None
    may_round = device.startswith("cuda") and gpu_has_bf16() and not (fidelity and fidelity.too_narrow)
    precision = precision or ("bf16" if may_round else "fp32")
    if precision not in DTYPES:
        raise InputError(f"precision: give one of {', '.join(DTYPES)}")
    return device, precision
