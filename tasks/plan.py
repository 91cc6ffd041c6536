"""What a run would do and need, found without changing anything."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import InputError, KilnError
from ..modeling import batches, hardware, stock, tuning
from ..modeling.families import skeleton
from ..recipes.model import Gpt
from ..recipes.schema import Recipe
from ..storage.workspace import Workspace
from . import pinning, status
from .data.intake import check_sources
from .data.prepare import Prepared, prepare
from .packages import check_packages


def plan(recipe: Recipe, workspace: Workspace) -> dict[str, Any]:
    problems: list[str] = []
    found: dict[str, Any] = {"name": recipe.name, "state": "new", "stages": [], "problems": problems, "warnings": []}

    @contextmanager
    def checking() -> Iterator[None]:
        try:
            yield
        except KilnError as error:
            problems.append(str(error))

    run, prepared = workspace.run(recipe.name), Prepared([], None, None, 0)
    with checking():
        check_packages(recipe)
    with checking():
        check_sources(recipe, workspace)
        prepared = prepare(recipe, workspace, None)
        found["stages"] = prepared.stages
    dataset = prepared.dataset
    if run.exists():
        found["state"] = status.state(run)
        with checking():
            recipe, dataset = pinning.resumed(run, recipe), run.dataset()
            found["warnings"] += [
                f"{c}; the run keeps to its pinned inputs" for c in pinning.changed_inputs(run, recipe, workspace)[:5]
            ]
    if dataset:
        found |= {"steps": batches.total_steps(recipe, dataset), "passes": batches.passes(recipe, dataset)}
        found["warnings"] += pinning.warnings(recipe, dataset)
    else:
        found |= {"steps": recipe.train.steps, "passes": None}

    vocab_size = dataset.vocab_size if dataset else prepared.vocab_size
    if vocab_size is None and recipe.model.vocab_size is None:
        found["warnings"].append(
            f"the tokenizer is not made yet: the sizes suppose {recipe.tokenizer.vocab_size:,} tokens"
        )
    spec = recipe.model.resolved(vocab_size or recipe.tokenizer.vocab_size)
    with checking():
        pinning.sized_model(recipe, vocab_size or 0)
        if not run.exists() and (origin := pinning.origin(recipe, workspace)) and dataset:
            pinning.check_origin(origin, spec, workspace.root / dataset.tokenizer)
    counts = skeleton(spec).parameter_counts()
    total = counts["total"]
    found |= {
        "parameters": counts,
        "optimizer": {"kind": tuning.optimizer_kind(recipe), "lr": tuning.peak_rate(recipe)},
        "exports_as": stock.architecture(spec),
    }

    with checking():
        if not recipe.compute.slurm:  # whose machines are not this one
            _check_hardware(recipe, spec, found)

    # Clean text and shards each take about 0.6 of the text; a checkpoint 12 bytes a parameter, an export 4.
    milestones = (found["steps"] or 0) // (recipe.checkpoint.keep_every or 2**62)
    needed = total * (12 * (recipe.checkpoint.keep + 2 + milestones) + 3 * 4) + (
        0 if dataset else int(1.2 * prepared.input_bytes)
    )
    free = shutil.disk_usage(
        next(folder for folder in (workspace.root, *workspace.root.parents) if folder.exists())
    ).free
    found["disk"] = {"needed": needed, "available": free}
    if needed > free and not run.exists():
        problems.append(
            f"the run needs about {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} are free; lower checkpoint.keep"
        )
    return found


def _check_hardware(recipe: Recipe, spec: Gpt, found: dict[str, Any]) -> None:
    layout = hardware.choose_layout(recipe, spec)
    available = hardware.memory_per_rank(layout.device, layout.ranks // recipe.compute.nodes)
    needed = hardware.memory_needed(recipe, spec, layout)
    found |= {"hardware": layout.model_dump(), "memory": {"needed": needed, "available": available}}
    if needed > available:
        raise InputError(
            f"a rank needs about {needed / 1e9:.1f} GB and has {available / 1e9:.1f}: "
            "lower compute.micro_batch_size, turn on compute.activation_checkpointing, or shard over more GPUs"
        )
