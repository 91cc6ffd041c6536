"""A trained model, ready for use: what `lmkiln.load` returns."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from ..errors import InputError
from ..recipes import syntax
from ..recipes.model import Gpt
from ..recipes.training import Compute, Sampling
from ..storage import manifest
from ..storage.attempts import Layout
from ..storage.run import Run
from ..storage.tokenizer import TextCodec
from ..storage.workspace import Workspace
from . import state, stock
from .decoding import continue_text
from .families import skeleton
from .language import Passage, evaluate, start_token
from .parallel import Replica, World


class TrainedModel:
    def __init__(self, spec: Gpt, tokenizer: Path, start: int, facts: dict[str, Any], device: str) -> None:
        """Allocates the model; `from_run` and `from_export` also fill it."""
        self.spec, self.tokenizer_folder, self.start, self.facts = spec, tokenizer, start, facts
        self.codec = TextCodec(tokenizer)
        self.opens_with_bos = start == self.codec.bos != self.codec.eos
        world = World(torch.device(device))
        layout = Layout(device="cpu", ranks=1, strategy="ddp", precision="fp32", micro_batch_size=1, threads=1)
        self.replica = Replica(skeleton(spec).eval(), world, layout)

    @classmethod
    def from_run(cls, run: Run, checkpoint: str = "latest", device: str = "cpu") -> "TrainedModel":
        folder, recipe = run.checkpoints.choose(checkpoint), run.recipe()
        facts = {"name": run.name, "uid": run.pinned["uid"], "step": manifest.require(folder)["step"]}
        spec = recipe.model.model_copy(update={"init_from": None})
        model = cls(spec, run.tokenizer, start_token(recipe, TextCodec(run.tokenizer)), facts, device)
        state.load(folder, {f"model/{name}": model.replica.part(name) for name in model.replica.parameters})
        return model

    @classmethod
    def from_export(cls, folder: Path, device: str = "cpu") -> "TrainedModel":
        if damage := manifest.damage(folder):
            raise InputError(f"{folder}: {damage}")
        about = manifest.require(folder)
        model = cls(Gpt(**about["model"]), folder, about["start_token"], about["run"], device)
        stock.load_weights(folder, model.replica)
        return model

    def encode(self, text: str) -> list[int]:
        return self.codec.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.codec.decode(list(ids))

    @torch.no_grad()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """For each position, the scores of the next token."""
        return self.replica(torch.tensor([list(ids)], device=self.replica.world.device))[0].cpu()

    @torch.no_grad()
    def generate(self, prompt: str, **sampling: Any) -> str:
        """What follows the prompt. The keywords are those of the recipe's `eval.sampling`."""
        try:
            settings = Sampling(**sampling)
            prompt.encode()
        except ValidationError as error:
            raise InputError(syntax.explain(error)) from None
        except UnicodeError:
            raise InputError("the prompt is not valid Unicode text") from None
        return continue_text(self.replica, self.codec, prompt, settings, self.start, lambda: True)

    @torch.no_grad()
    def evaluate(self, passages: dict[str, Passage]) -> dict[str, float]:
        return evaluate(self.replica, passages, self.start, max(1, 4096 // self.spec.context), lambda: True)


def default_device(compute: Compute) -> str:
    return "cuda" if compute.device != "cpu" and torch.cuda.is_available() else "cpu"


def is_export(folder: Path) -> bool:
    return (manifest.read(folder) or {}).get("kind") == "export"


def load(
    run: str | os.PathLike[str],
    workspace: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | int | None = None,
    device: str | None = None,
) -> TrainedModel:
    """Load an exported folder, or a run by its name: at its `latest` checkpoint, its `best`, or a step."""
    device = device or default_device(Compute())
    folder, home = Path(run), Workspace(workspace)
    named = home.run(str(run)) if str(run) == folder.name else None
    if not (named and named.exists()) and folder.is_dir():
        if not is_export(folder):
            raise InputError(f"{run} is neither a run's name nor an export: it has no valid {manifest.NAME} of one")
        if checkpoint is not None:
            raise InputError(f"{run} is an export, which has no checkpoints to choose from; name the run")
        return TrainedModel.from_export(folder, device)
    found = home.existing_run(str(run))
    if checkpoint is None and found.is_finished():
        return TrainedModel.from_export(found.export, device)
    return TrainedModel.from_run(found, "latest" if checkpoint is None else str(checkpoint), device)
