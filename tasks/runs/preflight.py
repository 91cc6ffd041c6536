"""The checks of a recipe that `plan` and `run` share. They need no server, and prepare nothing."""

import logging
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

from ...errors import InputError, missing_extra
from ...recipes.model import PretrainedConfig
from ...recipes.schema import Recipe
from ...storage.workspace import Workspace
from ..data import tokenizer
from ..data.benchmarks.stage import load_questions
from ..data.prepare import Prepared, prepare
from ..data.sources import check_first_rows, check_sources
from .create import resolve_model
from .init_model import check_init_model, find_init_model, require_reference

log = logging.getLogger(__name__)


def check_data(recipe: Recipe, workspace: Workspace) -> Prepared:
    """Make a dry run of the data stage, and read the first rows of each source of which nothing is cleaned yet."""
    check_sources(recipe, workspace)
    dry_run = prepare(recipe, workspace, None)
    begun = {job["source"] for job in dry_run.stages if job["stage"] == "clean" and job["cached"]}
    for source in recipe.data.sources:
        if source.name not in begun:
            check_first_rows(source, recipe, workspace)
    if any(job["stage"] == "benchmark" and not job["cached"] for job in dry_run.stages):
        for benchmark in recipe.eval.benchmarks:
            if benchmark.files:
                load_questions(benchmark, recipe.folder, workspace)
    return dry_run


def check_start(recipe: Recipe, workspace: Workspace) -> Path | None:
    """Refuse a starting model or an existing tokenizer that does not fit the recipe. Return the model's folder."""
    init_dir = find_init_model(recipe, workspace, weights=False)
    if recipe.tokenizer_in_use.path:
        with tempfile.TemporaryDirectory() as folder:
            vocab_size = tokenizer.pretrained_job(recipe, workspace).make(Path(folder))["vocab_size"]
            if init_dir:
                check_init_model(init_dir, recipe.model.resolved(vocab_size), Path(folder))
            resolve_model(recipe, vocab_size)
    elif init_dir:  # it inherits no tokenizer, since it is of another kind
        check_init_model(init_dir, recipe.model.resolved(1), init_dir)
    if isinstance(recipe.model, PretrainedConfig):
        from ...modeling.models.registry import build_model  # this imports torch

        build_model(recipe.model, init_dir)
    return init_dir


def check_memory(recipe: Recipe, base_dir: Path | None, vocab_size: int | None) -> None:
    """Refuse a run that this machine surely cannot hold, and warn of one that it may not. This imports torch."""
    from ...modeling.distributed.estimate import Fit
    from ...modeling.distributed.machines import these_machines
    from ...modeling.models.registry import build_model

    model = build_model(recipe.model.resolved(vocab_size or assumed_vocab_size(recipe)), base_dir)
    fit = Fit(recipe, model, these_machines(recipe.compute))
    if fit.surely_overflows:
        raise InputError(fit.problem())
    if not fit.fits:
        log.warning("it may run out of memory: %s", fit.problem())


def assumed_vocab_size(recipe: Recipe) -> int:
    """Return the size to suppose of a tokenizer that is not made yet. A pretrained model brings its own."""
    return 1 if isinstance(recipe.model, PretrainedConfig) else recipe.tokenizer_in_use.vocab_size


def check_requirements(recipe: Recipe, workspace: Workspace) -> None:
    """Raise an InputError that says how to install the first thing that the recipe needs and this machine lacks."""
    require_reference(recipe)
    compute = recipe.compute
    if compute.dask:
        _require_extra("compute.dask", module="prefect_dask", extra="dask")
    patterns = (pattern for source in recipe.input_sources for pattern in (*source.files, source.source, source.target))
    if any(str(pattern).startswith(("s3://", "s3a://")) for pattern in patterns):
        _require_extra("an s3:// source", module="s3fs", extra="s3")
    if getattr(recipe.model, "quantize", None):
        _require_extra("model.quantize", module="bitsandbytes", extra="quantize")
    if recipe.train.optimizer.kind == "adamw8bit":
        _require_extra("`adamw8bit`", module="bitsandbytes", extra="quantize")
    if compute.attention == "flash" and not compute.slurm:  # under Slurm, only the compute nodes need it
        _require_extra("compute.attention: flash", module="flash_attn", extra="flash")
    if compute.slurm and workspace.store.is_remote:
        raise InputError("compute.slurm needs a workspace in a folder that the cluster's nodes share, and not a bucket")
    if compute.slurm and not shutil.which("sbatch"):
        raise InputError("compute.slurm needs sbatch on the PATH; run this where Slurm's commands work")


def _require_extra(feature: str, *, module: str, extra: str) -> None:
    """Refuse a feature whose module is not installed."""
    if find_spec(module) is None:
        raise missing_extra(feature, extra)
