"""A run's status, read from its folder alone: what `lmkiln status` shows."""

import time
from itertools import islice
from typing import Literal, Self

from pydantic import BaseModel

from ...errors import Damaged
from ...recipes.fields import JsonDict
from ...storage.damage import skipping_damaged, warn_once
from ...storage.formats.benchmark import PackedBenchmark
from ...storage.run.attempts import FAILURES, Attempt, Cause, ExecutionConfig
from ...storage.run.folder import Run
from ...storage.run.provenance import Parent
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from ..progress import Eta
from ..tracking_record import TrackingRecord
from .exported import Exported
from .lineage import LastRefresh, RefreshOutcome, Verdict

RunState = Literal["running", "finished", "failed", "stopped", "damaged"]


class AttemptStatus(BaseModel):
    """One launch of a run. `ended` is its cause, or None while it is running."""

    number: int
    ended: Cause | None
    message: str
    pids: list[int]
    agent_pid: int | None
    started_at: float
    ended_at: float | None
    from_step: int
    to_step: int
    steps_lost: int
    """The steps after its last checkpoint, which the next attempt repeats."""
    save_seconds: float | None
    save_pause_seconds: float | None
    layout: ExecutionConfig | None
    notes: list[str]


class RunStatus(BaseModel):
    """The result of `lmkiln status --json`, and of each command that trains."""

    name: str
    task: str = ""
    state: RunState
    """Of a `damaged` run, only the name, the message and the location are known."""
    message: str
    """Why it failed or stopped, or was declined; or which file is damaged."""
    declined: bool = False
    """Whether it is a refresh that was not promoted."""
    champion: bool = False
    """Whether it is the best run so far of its registered model."""
    last_refresh: LastRefresh | None = None
    """How that model's last refresh ended."""
    step: int = 0
    steps: int = 0
    """0 until a run of `train.minutes` has measured its speed."""
    eta_seconds: float | None = None
    parent: Parent | None = None
    """For a fork: the run and the step that it branches from."""
    attempts: list[AttemptStatus] = []
    checkpoints: list[int] = []
    best_checkpoint: int | None = None
    metrics: dict[str, int | float] = {}
    benchmarks: dict[str, PackedBenchmark] = {}
    """The benchmarks that it scores. The scores are among the `metrics`."""
    samples: list[JsonDict] = []
    mlflow_run_id: str | None = None
    model_version: int | None = None
    export: str | None = None
    exported: Exported | None = None
    location: str
    """The run's folder, or its URL in a bucket."""


def outcome(run: Run) -> RunState:
    """Return the state that the run has once no process is working on it."""
    if run.is_finished():
        return "failed" if TrackingRecord.read(run).failure else "finished"
    if attempt := run.last_launch():
        record = attempt.read()
        if record.ended in FAILURES or record.gave_up:
            return "failed"
    return "finished" if run.is_declined() else "stopped"


def _cause(run: Run) -> str:
    """Return why a run that is not running has failed or stopped; nothing if it finished."""
    if run.is_finished():
        return TrackingRecord.read(run).failure or ""
    if (verdict := Verdict.read(run)) and not verdict.promoted:
        return f"declined: {verdict.reason}"
    attempt = run.last_launch()
    if attempt is None:
        return "it has not started yet"
    ending = attempt.ending()
    if ending.cause == "finished":
        return "it is not exported yet"
    return f"{attempt.title()} ended as {ending.cause}: {ending.message}"


def is_running(run: Run) -> bool:
    """Whether a run that has no export yet has a lease holder or a live rank."""
    if run.is_finished():
        return False
    attempt = run.last_launch()
    ranks = attempt.ranks() if attempt and attempt.is_current() else []
    return bool(run.lease.holder()) or any(rank.is_alive(TIMING.rank_fresh) for rank in ranks)


def state(run: Run) -> RunState:
    """Return `running` if a run has not ended and is being worked on, and else its `outcome`."""
    if not run.has_ended():
        if is_running(run):
            return "running"
        run.store.exchange_records(run.key)  # what was read before its holder left may lack the last checkpoint
    return outcome(run)


def _describe_attempt(run: Run, attempt: Attempt, running: bool) -> AttemptStatus:
    """Combine the supervisor's record of an attempt with its ranks' heartbeats."""
    record = attempt.read()
    ranks = attempt.ranks()
    ending = record.ending if running else attempt.ending()  # its supervisor may have died before recording one
    first_rank = ranks[0] if ranks else None
    resumed_from = first_rank.resumed_from if first_rank else None
    reached_step = max([record.from_step, *(rank.step for rank in ranks)])
    saved_step = run.saved_step() if record.to_step is None else record.to_step
    return AttemptStatus(
        number=attempt.number,
        ended=ending.cause if ending else None,
        message=ending.message if ending else "",
        pids=[rank.pid for rank in ranks],
        agent_pid=record.agent,
        started_at=record.started,
        ended_at=record.ended_at or (max(rank.beat for rank in ranks) if ending and ranks else None),
        from_step=record.from_step if resumed_from is None else resumed_from,
        to_step=reached_step,
        steps_lost=max(0, reached_step - saved_step) if ending else 0,
        save_seconds=first_rank.save_seconds if first_rank else None,
        save_pause_seconds=first_rank.save_pause_seconds if first_rank else None,
        layout=first_rank.layout if first_rank else None,
        notes=first_rank.notes if first_rank else [],
    )


def _eta_seconds(run: Run, attempt_number: int) -> float | None:
    """Estimate the time left from the timestamps of the latest metrics, so that evaluations and saves count too."""
    eta = Eta(run.total_steps)
    for entry in reversed(list(islice(run.metrics.backwards(), 200))):
        if entry["attempt"] == attempt_number:
            eta.update(entry["step"], at=entry["time"])
    return eta.seconds_left(now=time.time())


def describe(run: Run) -> RunStatus:
    return describe_all([run])[0]


def describe_all(runs: list[Run]) -> list[RunStatus]:
    """Return the statuses of some runs. Finding a champion reads all of a model's runs, so it is done once."""
    champions: dict[str, str] = {}  # by model
    refreshes: dict[str, LastRefresh | None] = {}

    def describe_one(run: Run) -> RunStatus:
        try:
            if (model := run.model_name) not in refreshes:
                workspace = Workspace(run.store)
                refreshes[model] = workspace.last_refresh(model).read()
                with skipping_damaged():
                    champions[model] = champion.name if (champion := workspace.champion(model)) else ""
            return _describe(run, champions.get(model) == run.name, refreshes[model])
        except Damaged as damage:
            return RunStatus(name=run.name, state="damaged", message=str(damage), location=run.location)

    return list(map(describe_one, runs))


def _describe(run: Run, is_champion: bool, last_refresh: LastRefresh | None) -> RunStatus:
    """Return the run's whole status. `step` is the live step of a running run, and else the last one saved."""
    run.require_whole()
    if run.is_finished():
        run.export_manifest()
    for cut in run.cut_logs():
        warn_once(str(cut.damage()))
    run_state = state(run)
    attempts = run.attempts()
    tracked = TrackingRecord.read(run)
    running = run_state == "running"
    statuses = [_describe_attempt(run, attempt, running and attempt is attempts[-1]) for attempt in attempts]
    is_finished = run.is_finished()
    step = (
        run.last_step
        if is_finished
        else max([run.saved_step(), *(own.to_step for own in statuses if run.is_declined())])
    )
    live_attempt = statuses[-1] if running and statuses else None
    return RunStatus(
        name=run.name,
        task=run.manifest.given["task"],
        state=run_state,
        message="" if running else _cause(run),
        declined=run.is_declined(),
        champion=is_champion,
        last_refresh=last_refresh,
        step=live_attempt.to_step if live_attempt else step,
        steps=run.total_steps,
        eta_seconds=_eta_seconds(run, live_attempt.number) if live_attempt else None,
        parent=run.manifest.parent,
        attempts=statuses,
        checkpoints=run.checkpoints.steps(),
        best_checkpoint=run.checkpoints.best(),
        metrics=run.latest_metrics(),
        benchmarks=run.benchmarks(),
        samples=next(run.samples.backwards(), {}).get("samples", []),
        mlflow_run_id=tracked.run_id,
        model_version=tracked.version,
        export=str(run.export_path) if is_finished else None,
        exported=Exported.read(run) if is_finished else None,
        location=run.location,
    )


class RunResult(RunStatus):
    """The result of `lmkiln run`: the status of the last stage's run."""

    earlier: list[RunStatus]
    """The stages before it."""

    @classmethod
    def of(cls, runs: list[Run]) -> Self:
        return cls(**dict(describe(runs[-1])), earlier=list(map(describe, runs[:-1])))


class RefreshedStage(RunStatus):
    """What a refresh did for one model, with the status of its new run or, if none was started, of its champion."""

    refresh: RefreshOutcome


class RefreshResult(RefreshedStage):
    """The result of `lmkiln refresh`, which is that of the first stage."""

    then: list[RefreshedStage]
    """The same for each later stage."""

    @classmethod
    def of(cls, results: list[tuple[Run, RefreshOutcome]]) -> Self:
        first, *later = (RefreshedStage(**dict(describe(run)), refresh=outcome) for run, outcome in results)
        return cls(**dict(first), then=later)
