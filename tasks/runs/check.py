"""The one check of a resolved recipe. `plan` prints its findings, and every flow raises the first that is an error.

It needs no server, and prepares nothing.
"""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from enum import Flag, auto
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...errors import InputError, KilnError, missing_extra
from ...recipes.model import PretrainedConfig
from ...storage.formats.interface import text_config
from ..data import tokenizer
from ..data.benchmarks.stage import load_questions
from ..data.prepare import Prepared, prepare
from ..data.read.remote import require_library
from ..data.sources import check_first_rows, check_sources
from ..environment import require_supported_mlflow
from .create import resolve_model
from .init_model import check_init_model
from .spec import RunSpec, later_stages

if TYPE_CHECKING:
    from ...modeling.distributed.estimate import Fit
    from ...modeling.distributed.machines import Machines
    from ...modeling.models.base import TrainableModel

log = logging.getLogger(__name__)

CHECKPOINT_BYTES = 12  # for each trained parameter: its weight, and two numbers of the optimizer
EXPORT_BYTES = 4  # for each parameter


class Part(Flag):
    """The parts of the check, in their order. A process leaves out those of the work that another machine does."""

    TASK = auto()
    DATA_PACKAGES = auto()
    TRAINING_PACKAGES = auto()
    START = auto()
    DATA = auto()
    MODEL = auto()
    MEMORY = auto()
    DISK = auto()

    PREPARING = TASK | DATA_PACKAGES | DATA
    TRAINING = TASK | TRAINING_PACKAGES | MODEL | MEMORY | DISK
    NEW_RUN = PREPARING | START
    ALL = NEW_RUN | TRAINING


class Finding(NamedTuple):
    """An error that would stop the run or, without one, a warning."""

    message: str
    error: KilnError | None = None


class Check:
    """The check of one run. What it measures on the way stays in its attributes, for `plan` to show."""

    def __init__(self, spec: RunSpec, machines: "Machines | None" = None) -> None:
        """`machines` are those of `plan --on`, in place of this one."""
        self.spec = spec
        self._recipe = spec.recipe
        self._machines = machines
        self.dry_run: Prepared | None = None
        self.vocab_size: int | None = None  # until the tokenizer is made
        self.model: TrainableModel | None = None  # on the meta device
        self.fit: Fit | None = None

    def parts_that_apply(self) -> Part:
        """Return the parts that can stop this run. One that exists has its data, and a finished one trains no more."""
        if self.spec.is_new:
            return Part.ALL
        if self.spec.run.has_ended():
            return Part.START
        return Part.ALL & ~Part.DATA & ~Part.DISK

    def findings(self, parts: Part) -> Iterator[Finding]:
        """Yield the findings of these parts. The cheap ones come first, so a caller can stop before torch is loaded."""
        checks: dict[Part, Callable[[], Iterable[str] | None]] = {
            Part.TASK: self._check_task,
            Part.DATA_PACKAGES: self._check_data_packages,
            Part.TRAINING_PACKAGES: self._check_training_packages,
            Part.START: self._check_start,
            Part.DATA: self._check_data,
            Part.MODEL: self._check_model,
            Part.MEMORY: self._check_memory,
            Part.DISK: self._check_disk,
        }
        for part in Part.ALL & parts:
            try:
                yield from map(Finding, checks[part]() or ())
            except KilnError as error:
                # Other machines have packages of their own.
                is_warning = self._machines and part in Part.DATA_PACKAGES | Part.TRAINING_PACKAGES
                yield Finding(str(error), None if is_warning else error)

    def measure(self, parts: Part) -> None:
        """Go through these parts only for the attributes that they set."""
        list(self.findings(parts))

    def _check_task(self) -> None:
        if self._recipe.task == "dpo" and self.spec.given.starts_from_scratch:
            raise InputError(
                "`task: dpo` tunes a trained model: give model.init_from, or a pretrained model.path, "
                "or make it a stage under `then`"
            )

    def _check_data_packages(self) -> None:
        if self._recipe.compute.dask:
            _require_extra("compute.dask", module="prefect_dask", extra="dask")
        for source in self._recipe.input_sources:
            for location in source.locations:
                require_library(location)

    def _check_training_packages(self) -> None:
        require_supported_mlflow()
        compute = self._recipe.compute
        if getattr(self._recipe.model, "quantize", None):
            _require_extra("model.quantize", module="bitsandbytes", extra="quantize")
        if self._recipe.train.optimizer.kind == "adamw8bit":
            _require_extra("`adamw8bit`", module="bitsandbytes", extra="quantize")
        if compute.attention == "flash" and not compute.slurm:  # under Slurm, only the compute nodes need it
            _require_extra("compute.attention: flash", module="flash_attn", extra="flash")
        if compute.slurm and (need := self.spec.workspace.store.unfit_for("cluster")):
            raise InputError(f"compute.slurm needs {need}")
        if compute.slurm and not shutil.which("sbatch"):
            raise InputError("compute.slurm needs sbatch on the PATH; run this where Slurm's commands work")

    def _check_start(self) -> Iterator[str]:
        """Check what the run starts from: its stored self, or a model and a tokenizer that must fit the recipe."""
        spec = self.spec
        recipe = self._recipe
        if spec.problem:
            raise spec.problem
        if spec.run.is_finished() and not spec.is_new:
            if unscored := {benchmark.name for benchmark in recipe.eval.benchmarks} - spec.run.benchmarks().keys():
                yield f"it was not scored on {', '.join(sorted(unscored))}; `lmkiln eval --benchmark` does that"
        elif spec.origin.stage and recipe.compute.nodes > 1 and not recipe.compute.slurm:
            yield f"each stage is joined by its own name: the other nodes need `lmkiln join {spec.run.name}` too"
        if spec.is_new and recipe.tokenizer_in_use.path:
            with tempfile.TemporaryDirectory() as folder:
                vocab_size = tokenizer.pretrained_job(recipe, spec.workspace).make(Path(folder))["vocab_size"]
                self.vocab_size = vocab_size
                if spec.init_dir:
                    check_init_model(spec.init_dir, recipe.model.resolved(vocab_size), Path(folder))
        elif spec.is_new and spec.init_dir:  # it inherits no tokenizer, since it is of another kind
            check_init_model(spec.init_dir, recipe.model.resolved(1), spec.init_dir)

    def _check_data(self) -> None:
        """Make a dry run of the data stage, and read the first rows of each source of which nothing is cleaned yet."""
        recipe = self._recipe
        workspace = self.spec.workspace
        check_sources(recipe, workspace)
        dry_run = prepare(recipe, workspace, None)
        begun = {job.source for job in dry_run.stages if job.stage == "clean" and job.cached}
        for source in recipe.data.sources:
            if source.name not in begun:
                check_first_rows(source, recipe, workspace)
        if any(job.stage == "benchmark" and not job.cached for job in dry_run.stages):
            for benchmark in recipe.eval.benchmarks:
                if benchmark.files:
                    load_questions(benchmark, recipe.folder, workspace)
        self.dry_run = dry_run
        self.vocab_size = self.vocab_size or dry_run.vocab_size

    def _check_model(self) -> None:
        """Build the model without its weights."""
        from ...modeling.models import build_model  # this imports torch

        spec = self.spec
        recipe = self._recipe
        if isinstance(recipe.model, PretrainedConfig):
            base_dir = spec.run.fetch_init_model() if spec.is_resumed else spec.init_dir
            if base_dir:  # or the check of the start has said why not
                if spec.is_new and "quantization_config" in text_config(base_dir):
                    raise InputError(
                        f"model.path: {recipe.model.path} is stored quantised, so that it can be neither trained in "
                        "full nor merged. Give its unquantised original, with `quantize: nf4` for four bits"
                    )
                self.model = build_model(recipe.model.resolved(self.vocab_size or 1), base_dir)
        else:
            self.model = build_model(recipe.model.resolved(self.vocab_size or recipe.tokenizer_in_use.vocab_size))
        resolve_model(recipe, self.vocab_size or 1)  # which refuses a `model.vocab_size` below the tokenizer's

    def _check_memory(self) -> Iterator[str]:
        """Refuse a model that the machines surely cannot hold, and warn of one that they may not."""
        from ...modeling.distributed.estimate import Fit
        from ...modeling.distributed.machines import these_machines

        if self.model is None or (self._recipe.compute.slurm and not self._machines):  # Slurm's nodes are not this one
            return
        self.fit = fit = Fit(self._recipe, self.model, self._machines or these_machines(self._recipe.compute))
        yield from fit.warnings()
        if fit.fits:
            return
        # Whoever names machines asks whether they will do, and loses no run to a cautious answer.
        if fit.surely_overflows or (self._machines and not fit.supposes_full_rows):
            raise InputError(fit.problem())
        yield f"it may run out of memory: {fit.problem()}"

    def _check_disk(self) -> None:
        """Refuse a disk that cannot hold even one checkpoint and the export."""
        if self.model is None or self._machines:
            return
        needed = (CHECKPOINT_BYTES + EXPORT_BYTES) * self.model.parameter_counts().trainable
        if needed > (free := free_disk(self.spec.workspace.root)):
            raise InputError(f"the run needs over {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} are free")


def _require_extra(feature: str, *, module: str, extra: str) -> None:
    """Refuse a feature whose module is not installed."""
    if find_spec(module) is None:
        raise missing_extra(feature, extra)


def free_disk(folder: Path) -> int:
    """Return the free bytes of the disk that holds the folder, or would."""
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def check(spec: RunSpec, parts: Part = Part.ALL) -> Check:
    """Log the warnings of one run, and raise its first error."""
    result = Check(spec)
    for finding in result.findings(parts & result.parts_that_apply()):
        if finding.error and spec.origin.stage:
            raise InputError(f"then.{spec.origin.stage}: {finding.message}")
        if finding.error:
            raise finding.error
        log.warning("%s", finding.message)
    spec.workspace.stat_cache.save()  # so that the data stage need not hash the files again
    return result


def check_stages(first: RunSpec, parts: Part = Part.ALL) -> list[RunSpec]:
    """Check every stage, so that none is refused after days of training the earlier ones. Return their specs."""
    return [check(stage, parts).spec for stage in chain([first], later_stages(first))]
