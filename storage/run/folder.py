"""A run's folder: the only thing that the trainer and the rest of lmkiln share."""

import os
import posixpath
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import Damaged
from ...recipes import syntax
from ...recipes.schema import Recipe
from .. import checksummed_recipe, links, upgrade
from ..bucket.store import open_store
from ..formats import manifest, tokenizer
from ..formats.benchmark import PackedBenchmark
from ..formats.dataset import Dataset, MixturePhase
from ..formats.export import CARD, ExportManifest
from ..formats.jsonl_log import STAMP_KEYS, JsonlLog
from ..json_record import LOST, JsonRecord, StopRequest, nothing
from ..lease import RECORD as LEASE_RECORD
from ..stat_cache import StatCache
from ..store import Store
from ..upgrade import RunRecord
from .attempts import Attempt
from .checkpoints import Checkpoints
from .documents import DocumentsRecord
from .provenance import Parent, RunManifest

FOLDER_VARIABLE = "LMKILN_RUN_FOLDER"
"""The environment variable that gives a rank or a Slurm job its run's folder."""

EXPORT_RECORD = "exported.json"
"""Says which weights a run exports. It is written just before the export."""


class Run:
    """The files of one run, whose folder is at `key` inside the workspace. The constructor touches none of them."""

    def __init__(self, store: Store, key: str) -> None:
        self.store = store
        self.key = key
        self.folder = store.path(key)
        self.location = posixpath.join(store.location, key)  # its folder, or its URL
        self.name = self.folder.name
        self.lease = store.lease(key)
        self.checkpoints = Checkpoints(store, f"{key}/checkpoints")
        self.metrics = JsonlLog(store, f"{key}/metrics.jsonl")
        self.samples = JsonlLog(store, f"{key}/samples.jsonl")
        self.way_out = f"Restore it from a copy, or `lmkiln delete {shlex.quote(self.name)}`"
        """What the user can do about a damaged file that cannot be made again."""

        def record(name: str, **handling: Any) -> JsonRecord:
            handling.setdefault("way_out", self.way_out)
            return RunRecord(store, f"{key}/{name}", **handling)

        self._dataset = record("dataset.json", is_due=self.exists)
        self._plan = record("plan.json", is_due=self.exists)
        self._benchmarks = record("benchmarks.json", derive=lambda: self._dataset.read().get("benchmarks"))
        self.verdict = record("verdict.json", derive=self._derive_verdict, is_due=self._was_judged)
        """Whether a refresh was promoted."""
        self.length = record("length.json", derive=self._derive_length, is_due=self._was_timed)
        """The `steps` and `settings` that `train.minutes` became."""
        self.early_stop = record("early-stop.json", derive=self._derive_early_stop)
        """The `step` at which `train.patience` ran out."""
        self.later_stages = record("then.json", way_out="`lmkiln run` of the recipe's own file writes it again")
        """The recipe's `then`, as it was written."""
        self.retirement = record("retired.json", derive=lambda: True)
        """Is there once a refresh has taken the run's checkpoints and data."""
        self.held_out = DocumentsRecord(store, f"{key}/held-out.json.gz", way_out="`lmkiln repair` samples it again")
        """The text by which its model is judged."""
        self.new_text = DocumentsRecord(store, f"{key}/new-text.json.gz", way_out=self.way_out)
        """A sample of each of a refresh's new files."""
        self.stop_request = StopRequest(store, f"{key}/stop.json")

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.store, self.key)

    @classmethod
    def at(cls, folder: Path) -> "Run":
        """Open a run by its local folder, as the processes that train it do."""
        return cls(open_store(folder.parent.parent), f"{folder.parent.name}/{folder.name}")

    @classmethod
    def of_this_process(cls, folder: str | None = None) -> "Run":
        """Open the run of a rank or a Slurm job. The variable comes first: the working directory loses symlinks."""
        run = cls.at(Path(folder or os.environ.get(FOLDER_VARIABLE) or Path.cwd()))
        run.lease.inherit()
        return run

    def _fetch(self, name: str) -> Path:
        return self.store.fetch(f"{self.key}/{name}")

    def record(self, name: str) -> JsonRecord:
        """Return a JSON file that a feature keeps in the run's folder, and can do without if it is damaged."""
        return RunRecord(self.store, f"{self.key}/{name}", derive=nothing)

    def records(self) -> list[JsonRecord]:
        """Return all of the run's records, with those of its attempts."""
        names = (
            key.removeprefix(f"{self.key}/")
            for pattern in ("*.json", "translations/*.json")
            for key in self.store.list_written(self.key, pattern)
        )
        features = [self.record(name) for name in names if name not in (manifest.NAME, LEASE_RECORD)]
        own = [value for value in vars(self).values() if isinstance(value, JsonRecord)]
        of_attempts = [record for attempt in (*self.attempts(), *self.jobs()) for record in attempt.records()]
        return list({record.key: record for record in (*of_attempts, *features, *own)}.values())

    def _was_judged(self) -> bool:
        has_ended = self.is_finished() or self.retirement.read()
        return bool(has_ended and self.manifest.champion)

    def _derive_verdict(self) -> object:
        """Only a promoted run is exported, and only an ended one retired. Any other is judged again."""
        if not self.manifest.may_retire:  # such a run may have been exported though it was declined
            return LOST
        if not (self.is_finished() or self.retirement.read()):
            return None
        return {"promoted": self.is_finished(), "reason": "the record of its scores was lost"}

    def _was_timed(self) -> bool:
        return self.saved_step() > 0 and not self.manifest.steps

    def _derive_length(self) -> object:
        """Each checkpoint has a copy. A run that has saved nothing yet is timed again."""
        manifests = (self.checkpoints.manifest(step) for step in self.checkpoints.steps() if step)
        has_trained = self.saved_step() or self.is_finished()
        return next((saved.length for saved in manifests if saved and saved.length), LOST if has_trained else None)

    def _derive_early_stop(self) -> object:
        """The last attempt finished at that step. If it has not finished, the next one stops there again."""
        attempt = self.last_attempt()
        if attempt is None or attempt.ending().cause != "finished":
            return None
        step = attempt.read().to_step
        return {"step": step} if step else LOST

    def require_whole(self) -> None:
        """Raise Damaged if one of the small files that define the run is lost. It hashes no large one."""
        self.require_whole_recipe()
        self.require_weights()
        for record in (self._dataset, self._plan, self.length, self.early_stop, self.verdict):
            record.read()

    def require_weights(self) -> None:
        """Raise Damaged if the run has lost its export, and has no checkpoint to make it from."""
        was_exported = self.store.was_written(f"{self.key}/{EXPORT_RECORD}")
        if was_exported and not (self.checkpoints.steps() or self.is_finished()):
            raise Damaged(f"{self.location}/export", "missing", self.way_out)

    def cut_logs(self) -> list[JsonlLog]:
        """Return the logs that are shorter than the last attempt or job left them."""
        last = self.last_launch()
        sizes = last.read().log_bytes if last else {}
        return [log for log in (self.metrics, self.samples) if log.whole_size() < sizes.get(log.path.name, 0)]

    def upgrade_format(self) -> None:
        """Rewrite a run of an earlier format in today's, before its recipe is changed or a process is started."""
        if not upgrade.is_outdated(self.store, self.key):
            return
        manifest.require_intact(self.folder, self.way_out)  # or the damage would get a valid hash

        def amend_manifest(**fields: object) -> None:
            self.store.write(f"{self.key}/{manifest.NAME}", manifest.amended(self.folder, **fields))

        upgrade.rewrite_run(self.store, self.key, amend_manifest)

    @property
    def recipe_file(self) -> Path:
        return self._fetch("recipe.yaml")

    @property
    def dataset_file(self) -> Path:
        return self._fetch("dataset.json")

    def fetch_tokenizer(self) -> Path:
        """Return the folder of the run's tokenizer, or raise Damaged."""
        folder = self._fetch("tokenizer")
        manifest.require_intact(manifest.fetch(self.store, self.key), self.way_out, prefix="tokenizer/")
        return folder

    def fetch_init_model(self) -> Path:
        """Return the stored copy of the model that `model.init_from` or `model.path` named, or raise Damaged."""
        folder = self.store.fetch(self._init_model_key)
        if self.sealed_init_model():
            way_out = "`lmkiln repair` restores it, if the workspace has a whole copy. Or else restore it from your own"
            stat_cache = StatCache.of_workspace(self.store.root)
            manifest.require_intact(folder, way_out, stat_cache, editable=CARD)
            with suppress(OSError):  # the workspace may be read-only
                stat_cache.save()
        return folder

    def fetch_base(self) -> Path | None:
        """Like `fetch_init_model`, for the pretrained model that the run fine-tunes, if there is one."""
        return self.fetch_init_model() if self.manifest.base else None

    def sealed_init_model(self) -> str | None:
        """Return the key of that copy if it should have a manifest. Format 1 gave a pretrained model's none."""
        has_manifest = self.has_init_model() and (self.manifest.base_folder or not self.manifest.base)
        return self._init_model_key if has_manifest else None

    @property
    def _init_model_key(self) -> str:
        return (self.exists() and self.manifest.base_folder) or f"{self.key}/origin"

    @property
    def init_model_path(self) -> Path:
        """The folder of that copy, with only its manifest downloaded."""
        return manifest.fetch(self.store, self._init_model_key)

    def has_init_model(self) -> bool:
        return self.store.exists(self._init_model_key)

    def has_adapters(self) -> bool:
        return bool(getattr(self.recipe().model, "lora", None))

    def fetch_export(self) -> Path:
        return self._fetch("export")

    @property
    def export_path(self) -> Path:
        """The export's folder, with only its manifest downloaded."""
        return manifest.fetch(self.store, f"{self.key}/export")

    @property
    def export_way_out(self) -> str:
        """What the user can do about a damaged export."""
        return f"`lmkiln run {shlex.quote(self.name)}` exports it again, if the checkpoint is still there"

    def export_manifest(self) -> ExportManifest:
        return manifest.require(self.export_path, ExportManifest, way_out=self.export_way_out)

    def exists(self) -> bool:
        """Whether the run was created. One that has begun to train exists even if its manifest is lost."""
        return self.store.exists(f"{self.key}/{manifest.NAME}") or self.attempt(1).exists()

    def create(
        self, recipe: Recipe, dataset: Dataset, mixture: list[MixturePhase], pinned: RunManifest, tokenizer_dir: Path
    ) -> None:
        """Write the run's files. The manifest comes last, and makes the run exist."""
        for name in ("tokenizer", "checkpoints", "logs", "attempts"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for name in tokenizer.FILES:
            links.link_or_copy(tokenizer_dir / name, self.folder / "tokenizer" / name, self.store.root)
        self.write_recipe(recipe)
        self._dataset.write(dataset.model_dump())
        self._plan.write([phase.model_dump() for phase in mixture])
        if dataset.benchmarks:
            self.write_benchmarks(dataset.benchmarks)
        immutable = ("dataset.json", "plan.json", *(f"tokenizer/{name}" for name in tokenizer.FILES))
        entries = {name: manifest.file_entry(self.folder / name) for name in immutable}
        content = manifest.encode(pinned.model_copy(update={"uid": pinned.uid, "files": entries}))
        self.store.write(f"{self.key}/{manifest.NAME}", content)

    def copy_init_model(self, paths: list[Path]) -> None:
        """Give the run its own copy of the files of the model that it starts from."""
        with self.store.publish(f"{self.key}/origin") as staging_dir:
            for path in paths:
                if path.is_file():
                    links.link_or_copy(path, staging_dir / path.name, self.store.root)

    @cached_property
    def manifest(self) -> RunManifest:
        return manifest.require(manifest.fetch(self.store, self.key), RunManifest, way_out=self.way_out)

    @property
    def total_steps(self) -> int:
        """The run's length; 0 while it has yet to measure its speed."""
        return self.manifest.steps or int(self.length.read({"steps": 0})["steps"])

    @property
    def last_step(self) -> int:
        """The step at which the run ends: its length, unless it has stopped early."""
        return int(self.early_stop.read({"step": self.total_steps})["step"])

    def as_parent(self, step: int | None = None) -> Parent:
        """Return a reference to one of the run's checkpoints or, by default, to the weights of its export."""
        if step is None:
            step = self.export_manifest().run.step
        return Parent(name=self.name, uid=self.manifest.uid, step=step)

    def require_whole_recipe(self) -> None:
        is_format_1 = self.manifest.format_version == 1  # which has no checksum
        data = self.store.read(f"{self.key}/recipe.yaml")
        if not (data and (is_format_1 or checksummed_recipe.is_whole(data))):
            raise Damaged(f"{self.location}/recipe.yaml", "missing" if data is None else "damaged", self.way_out)

    def recipe(self) -> Recipe:
        """Return the stored recipe. Under `train.minutes`, it has the values that the timing run found."""
        is_outdated = upgrade.is_outdated(self.store, self.key)
        self.require_whole_recipe()
        path = self.recipe_file
        tree = upgrade.upgrade_recipe(syntax.read(path)) if is_outdated else syntax.read(path)
        recipe = Recipe.checked(tree, (), path.resolve().parent, origin=str(path))
        length = self.length.read() if recipe.train.minutes else None
        return recipe.with_values(length["settings"]) if length else recipe

    def located_recipe(self) -> Recipe:
        """Return the stored recipe, with its paths relative to the folder of the user's own recipe file."""
        return self.recipe().moved_to(self.store.root / self.manifest.folder)

    def write_recipe(self, recipe: Recipe) -> None:
        """Store the recipe without its later stages, which are runs of their own."""
        self.upgrade_format()
        tree = recipe.model_dump(mode="json", exclude={"then"})
        self.store.write(f"{self.key}/recipe.yaml", checksummed_recipe.encode(tree))

    def dataset(self) -> Dataset:
        return Dataset.model_validate(self._dataset.read())

    def benchmarks(self) -> dict[str, PackedBenchmark]:
        """Return the benchmarks that the run scores, by name. Unlike its data, they may change between attempts."""
        return {name: PackedBenchmark(**packed) for name, packed in self._benchmarks.read({}).items()}

    def write_benchmarks(self, benchmarks: Mapping[str, PackedBenchmark]) -> None:
        self._benchmarks.write({name: packed.model_dump() for name, packed in benchmarks.items()})

    def mixture(self) -> list[MixturePhase]:
        """Return the data plan: the mixture of sources in each range of steps."""
        return [MixturePhase(**phase) for phase in self._plan.read()]

    def _attempts_in(self, folder: str) -> list[Attempt]:
        keys = self.store.list(f"{self.key}/{folder}", "[0-9]*")
        return sorted((Attempt(self.store, key) for key in keys), key=lambda attempt: attempt.number)

    def attempts(self) -> list[Attempt]:
        """Return the attempts at training, oldest first."""
        return self._attempts_in("attempts")

    def jobs(self) -> list[Attempt]:
        """Return the attempts at the jobs outside training, oldest first."""
        return self._attempts_in("jobs")

    def last_attempt(self) -> Attempt | None:
        return next(reversed(self.attempts()), None)

    def last_launch(self) -> Attempt | None:
        """Return the attempt or the job that was started last."""
        latest = [*self.attempts()[-1:], *self.jobs()[-1:]]
        return max(latest, key=lambda attempt: attempt.read().started, default=None)

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.store, f"{self.key}/attempts/{number:04d}")

    def job(self, number: int) -> Attempt:
        return Attempt(self.store, f"{self.key}/jobs/{number:04d}")

    def new_attempt(self) -> Attempt:
        self.upgrade_format()
        return Attempt.begin(self.store, f"{self.key}/attempts")

    def new_job(self) -> Attempt:
        self.upgrade_format()
        return Attempt.begin(self.store, f"{self.key}/jobs")

    def saved_step(self) -> int:
        """Return the step of the latest checkpoint, or 0."""
        return max(self.checkpoints.steps(), default=0)

    @property
    def model_name(self) -> str:
        """The name under which the run's model is registered."""
        return self.manifest.model_name or self.name

    @property
    def recipe_name(self) -> str:
        """The name of the recipe that the run belongs to. For a later stage, that is the first stage's model."""
        return self.model_name.removesuffix(f".{self.manifest.stage}") if self.manifest.stage else self.model_name

    def is_declined(self) -> bool:
        """Whether the run is a refresh that was judged, and not promoted."""
        return not self.verdict.read({"promoted": True})["promoted"]

    def is_trained(self) -> bool:
        """Whether the last attempt saved the last step, intact. The judge and the export may still be to do."""
        attempt = self.last_attempt()
        finished = attempt is not None and attempt.read().ended == "finished"
        return finished and self.checkpoints.find_corruption(self.last_step) is None

    def is_finished(self) -> bool:
        """Whether the run has its export, which is written last and appears whole. It may have been damaged since."""
        return bool(self.store.list(f"{self.key}/export", "[!.]*"))

    def has_ended(self) -> bool:
        """Whether no work is left on the run: it has its export, or it was declined and gets none."""
        return self.is_finished() or self.is_declined()

    def delete_parts(self, keys: Iterable[str]) -> None:
        """Delete some of the files and folders of a run that has ended. Raise LeaseHeld if a process is at work on it.

        It does not take the lease: under that, a bucket loses a checkpoint only once it has a newer one.
        """
        self.lease.require_free()
        for key in keys:
            self.store.delete(key)

    def delete(self) -> None:
        self.store.delete(self.key)

    def latest_metrics(self) -> dict[str, float]:
        """Return the latest value of each metric. It reads back only as far as the last evaluation."""
        latest: dict[str, float] = {}
        for entry in self.metrics.backwards():
            latest = entry | latest
            if "train/loss" in latest and "val/loss" in latest:
                break
        return {name: value for name, value in sorted(latest.items()) if name not in STAMP_KEYS}
