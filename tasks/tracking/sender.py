"""The parts in which a run is sent to MLflow: its metrics, its artifacts, its model and its forecast."""

import re
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mlflow.entities import Metric

from ...recipes.fields import JsonDict
from ...storage import files, links
from ...storage.formats import manifest
from ...storage.formats.jsonl_log import STAMP_KEYS, Sample
from ...storage.run.folder import Run
from ...storage.run.study import Study, TrialScores
from ...storage.run.translations import fetch_translations, read_test_signatures
from ...storage.workspace import Workspace
from ..runs.lineage import Verdict
from ..tracking_record import TrackingRecord, promoted_at
from . import mlflow_run, mlflow_store, registry, studies

_MLFLOW_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_METRICS_PER_CALL = 900  # and the rest of a line; MLflow takes 1,000
_SAMPLE_COLUMNS = 90


def metric_name(name: str) -> str:
    """Return a metric's name in a form that MLflow accepts.

    In `val/SOURCE/…`, a source's name with other characters becomes a slug, and a hash keeps two such names apart.
    """
    match = re.fullmatch(r"val/(.*)/(\w+)", name, re.S)
    if match is None or re.fullmatch(r"\w[\w .:-]*", match[1]):
        return name
    source, metric = match.groups()
    return f"val/{files.slug(source)}-{files.digest(source)[:4]}/{metric}"


def _samples_page(samples: list[Sample]) -> str:
    """Return samples as text for MLflow's viewer, which wraps no line."""

    def block(label: str, text: str) -> str:
        lines = (part for line in text.splitlines() for part in textwrap.wrap(line, _SAMPLE_COLUMNS) or [""])
        return "\n".join([f"{label}:", *(f"    {line}" for line in lines)])

    pages = (f"{block('Prompt', sample['prompt'] or '(none)')}\n{block('Model', sample['text'])}" for sample in samples)
    return "\n\n---\n\n".join(pages) + "\n"


def _write_manifest(artifacts_dir: Path) -> None:
    """Record the hashes of a run's artifacts, beside their folder. A forecast's chart may still change."""
    paths = (path for path in sorted(artifacts_dir.rglob("*")) if path.is_file() and path.name != "forecast.png")
    entries = {str(path.relative_to(artifacts_dir.parent)): manifest.file_entry(path) for path in paths}
    if entries:
        manifest.write(artifacts_dir.parent, manifest.Manifest(kind="artifacts", files=entries))


class Sender:
    """Sends what a run's TrackingRecord does not list yet. The caller holds the run's `tracking_lock`.

    Each `send_` generator yields after a piece of work, which it has by then recorded as sent.
    """

    def __init__(self, run: Run, workspace: Workspace, prefect_url: str | None) -> None:
        """Find or create the MLflow run, and send its params. `prefect_url` is the flow run's page, to link to."""
        self._run = run
        self._workspace = workspace
        self._client = client = mlflow_store.connect(workspace)
        self._seen_steps: dict[str, set[int]] = defaultdict(set)  # by metric, in the log up to `_metrics_offset`
        self._metrics_offset = 0

        sent = TrackingRecord.read(run)
        info = mlflow_run.find(client, run.manifest.uid, sent.run_id)
        if info is None:
            started = next((attempt.read().started for attempt in run.attempts()), 0) or time.time()
            experiment = run.recipe().tracking.experiment
            info = mlflow_run.create_named(client, run.name, run.manifest.uid, experiment, started, workspace)
        self._run_id: str = info.run_id
        if info.run_id != sent.run_id:  # also when the store was wiped, or the run deleted there
            prefect_url = prefect_url or sent.prefect_url
            TrackingRecord(run_id=info.run_id, experiment_id=info.experiment_id).write(run)
        mlflow_run.send_params(client, run, info.run_id, prefect_url)
        if prefect_url:
            TrackingRecord.update(run, prefect_url=prefect_url)
        trial = run.manifest.trial
        if trial and (study_run_id := studies.open_study(client, Study(run.store, trial.study), workspace)):
            client.set_tag(info.run_id, "mlflow.parentRunId", study_run_id)

    def set_state(self, state: str) -> None:
        """Give the MLflow run its status, and the time at which the run's last process ended."""
        if TrackingRecord.read(self._run).state == state:
            return
        if state == "running":
            self._client.update_run(self._run_id, "RUNNING")
        else:
            last = self._run.last_launch()
            ended_at = last.read().ended_at if last else None
            end_time = int(ended_at * 1000) if ended_at else None
            self._client.set_terminated(self._run_id, _MLFLOW_STATUSES[state], end_time)
        TrackingRecord.update(self._run, state=state)

    def send_model(self) -> Iterator[None]:
        sent = TrackingRecord.read(self._run)
        chosen_at = promoted_at(self._run)
        if sent.version is None or chosen_at not in (None, sent.promoted_at):
            version = registry.register(self._client, self._run, self._run_id)
            TrackingRecord.update(self._run, version=version, promoted_at=chosen_at, failure=None)
            yield

    def link_copies(self) -> Iterator[None]:
        """Where the artifacts are in the workspace, store each large file once, and list them in a manifest.

        Nothing writes to them later.
        """
        run = self._run
        sent = TrackingRecord.read(run)
        if sent.described and not sent.links_copies and (sent.version or run.manifest.trial or not run.is_finished()):
            folder = mlflow_store.local_artifacts(self._client, self._run_id, self._workspace)
            originals = [run.folder / "tokenizer", run.export_path, run.init_model_path]
            for copy, original in links.find_copies([*originals, folder] if folder else []).items():
                if folder and copy.is_relative_to(folder):
                    links.replace_with_link(copy, original)
            if folder:
                _write_manifest(folder)
            TrackingRecord.update(run, links_copies=True)
            yield

    def restore_artifacts(self) -> Iterator[None]:
        """Have the artifacts in the workspace sent again, unless their manifest shows that they are intact."""
        run = self._run
        sent = TrackingRecord.read(run)
        folder = mlflow_store.local_artifacts(self._client, self._run_id, self._workspace)
        if folder and sent.described and manifest.find_corruption(folder.parent):
            if sent.version and run.is_finished():
                registry.log_model(self._client, run, self._run_id)
            files.remove(folder / "tokenizer")  # its files may be links, and MLflow writes in place
            unsent = {"described": False, "samples": 0, "translations": False, "forecast": None, "links_copies": False}
            TrackingRecord.update(run, **unsent)
            yield

    def send_forecast(self) -> Iterator[None]:
        report = studies.forecast_of(self._run)
        if report and TrackingRecord.read(self._run).forecast != (digest := files.digest(report)):
            studies.send_forecast(self._client, self._run, self._run_id, report)
            TrackingRecord.update(self._run, forecast=digest)
            yield

    def send_artifacts(self) -> Iterator[None]:
        run, client, run_id = self._run, self._client, self._run_id
        sent = TrackingRecord.read(run)
        if not sent.described:
            mlflow_run.send_inputs(client, run, run_id)
            TrackingRecord.update(run, described=True)
        for entry, offset in run.samples.read_stored(sent.samples):
            client.log_text(run_id, _samples_page(entry["samples"]), f"samples/step-{entry['step']:08d}.txt")
            TrackingRecord.update(run, samples=offset)
            yield
        if run.is_finished() and not sent.translations and fetch_translations(run).exists():
            client.log_artifacts(run_id, str(fetch_translations(run)), "translations")
            for name, signature in read_test_signatures(run).items():
                client.set_tag(run_id, f"sacrebleu.{name}", signature)
            TrackingRecord.update(run, translations=True)

    def send_metrics(self) -> Iterator[None]:
        """Send any verdict, the summary of the attempts, and the metrics beyond the recorded offset of the log.

        MLflow ignores an exact repeat and keeps any other. So a step that was trained twice sends only its first
        value, and the timestamps are the log's.
        """
        run, client, run_id = self._run, self._client, self._run_id
        sent = TrackingRecord.read(run)
        if not sent.has_verdict and (verdict := Verdict.read(run)):
            client.set_tag(run_id, "lmkiln.promoted", str(verdict.promoted))
            client.set_tag(run_id, "lmkiln.reason", verdict.reason)
            TrackingRecord.update(run, has_verdict=True)
        endings = (f"{attempt.number}: {attempt.read().ended or 'running'}" for attempt in run.attempts()[-100:])
        if (attempts := "; ".join(endings)) != sent.attempts:
            client.set_tag(run_id, "lmkiln.attempts", attempts)
            TrackingRecord.update(run, attempts=attempts)

        if run.manifest.trial and (scores := TrialScores.read(run)) and scores.text != sent.scores:
            bits_per_byte = sum(scores.bits) / max(1, sum(scores.bytes))
            client.log_metric(run_id, "sweep/bits_per_byte", bits_per_byte, step=run.total_steps)
            TrackingRecord.update(run, scores=scores.text)

        sent_offset = sent.metrics or 0
        if sent_offset > run.metrics.size():  # the log has been cut, and new entries will take the lost ones' place
            sent_offset = self._metrics_offset = 0
        batch = self._branching_point() if sent.metrics is None else []
        for entry, offset in run.metrics.read_stored(self._metrics_offset):
            self._metrics_offset = offset
            new_metrics = self._first_values(entry)  # also of entries that were sent, to know their steps
            if offset > sent_offset:
                batch += new_metrics
            if len(batch) >= _METRICS_PER_CALL:
                client.log_batch(run_id, batch)
                TrackingRecord.update(run, metrics=offset)
                batch = []
                yield
        if batch:
            client.log_batch(run_id, batch)
        TrackingRecord.update(run, metrics=max(sent_offset, self._metrics_offset))

    def _first_values(self, entry: JsonDict) -> list[Metric]:
        """Return an entry's metrics, without those that an earlier entry had for its step."""
        step = entry["step"]
        names = [name for name in entry if name not in STAMP_KEYS and step not in self._seen_steps[name]]
        for name in names:
            self._seen_steps[name].add(step)
        return [Metric(metric_name(name), entry[name], int(entry["time"] * 1000), step) for name in names]

    def _branching_point(self) -> list[Metric]:
        """Return, for a fork, its parent's last losses up to the step where it branches: its curves start there."""
        origin = self._run.manifest.parent
        parent = self._workspace.run(origin.name) if origin else None
        if not (origin and parent and parent.exists() and parent.manifest.uid == origin.uid):
            return []
        last: dict[str, JsonDict] = {}
        for entry, _ in parent.metrics.read():
            for prefix in ("train/", "val/"):
                if entry["step"] <= origin.step and f"{prefix}loss" in entry:
                    last[prefix] = {key: value for key, value in entry.items() if key.startswith((prefix, *STAMP_KEYS))}
        return [metric for entry in last.values() for metric in self._first_values(entry)]
