"""The data stage's jobs as Prefect tasks: in this process, on a process pool, or on Dask."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Lock
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.states import Completed
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from ..recipes.training import ComputeConfig
from ..storage.cache import Output
from ..storage.workspace import Workspace
from ..tasks import progress
from ..tasks.data.workers import MIN_POOL_BYTES, WorkerPool, Workers, died_too_often, new_pool, worker_count
from .server.flush_events import remembered

log = logging.getLogger(__name__)

_MIN_POOL_BYTES_BY_STAGE = {"pack": 100e6}  # where that stage alone is left to do
# A Prefect task costs what a few megabytes of input do, and one that is lost on Dask should not be long.
_MIN_BATCH_BYTES = 4e6
_MAX_BATCH_BYTES = 1e9
_BYTES_PER_JOB = 1e5  # its files and its lock, as so much input
_PART = "a part of dedup"

Batch = list[Output[Any]]
"""Outputs of one stage and source, which one Prefect task builds."""


# lmkiln's manifests decide what is cached. Prefect's own cache would say Cached of an output that has been deleted.
@task(cache_policy=NO_CACHE, persist_result=False)
@remembered
def build(make: Callable[[], bool], reason: str) -> Any:
    """Build a batch, and end as Completed or as Cached.

    `make` does the work. Prefect and Dask would take the outputs themselves apart, in search of futures.
    """
    return Completed(message=reason) if make() else Completed(name="Cached")


def _name(batch: Batch) -> str:
    job = batch[0].job
    name = job.stage if job.label == job.stage else f"{job.stage} {job.label}"
    return f"{name} and {len(batch) - 1:,} more" if len(batch) > 1 else name


def _task_for(batch: Batch) -> Task[..., Any]:
    """Return the `build` task, named after the batch's stage and jobs."""
    name = _name(batch)
    return build.with_options(name=batch[0].job.stage, task_run_name=lambda: name)  # a string would be a template


def _cost(*outputs: Output[Any]) -> float:
    return sum(output.job.size + _BYTES_PER_JOB for output in outputs)


def _by_source(outputs: list[Output[Any]]) -> list[Batch]:
    batches: dict[str, Batch] = {}
    for output in outputs:
        batches.setdefault(output.job.source, []).append(output)
    return list(batches.values())


def cut_into_batches(outputs: list[Output[Any]], workers: int) -> list[Batch]:
    """Return batches to start in turn. Each takes a share of the work that is left, so all workers end together."""
    batches: list[Batch] = []
    left = _cost(*outputs)
    room = 0.0
    largest_first = sorted(outputs, key=lambda output: -output.job.size)
    for output in (output for group in _by_source(largest_first) for output in group):
        if _cost(output) > room or output.job.source != batches[-1][0].job.source:
            batches.append([])
            room = min(_MAX_BATCH_BYTES, max(_MIN_BATCH_BYTES, left / (2 * workers - 1)))
        batches[-1].append(output)
        room -= _cost(output)
        left -= _cost(output)
    return sorted(batches, key=lambda batch: -_cost(*batch))


def _commonest_reason(outputs: list[Output[Any]]) -> str:
    """Return `, because …` for the outputs that replace earlier ones; nothing if all are new."""
    reasons = Counter(output.reason for output in outputs if output.reason != "new")
    if not reasons:
        return ""
    return f", {'because' if len(reasons) == 1 else 'in part because'} {reasons.most_common(1)[0][0]}"


def _build_all(
    batch: Batch, processes: WorkerPool | None = None, on_built: Callable[[Output[Any]], None] | None = None
) -> bool:
    """Build the outputs in turn, here or in other processes. Return whether any was still missing."""
    built = False
    for output in batch:
        built |= processes.call(_name([output]), output.build) if processes else output.build()
        if on_built:
            on_built(output)
    return built


@contextmanager
def _progress(pending: list[Output[Any]]) -> Iterator[Callable[[Output[Any]], None]]:
    """Show a stage's progress. Yield the function to call with each output that is built, from any thread."""
    lock = Lock()
    count = 0
    done = 0.0

    def on_built(output: Output[Any]) -> None:
        nonlocal count, done
        with lock:
            count += 1
            done += _cost(output)
            update_bar(done, f"{count}/{len(pending)}")

    with progress.bar(pending[0].job.stage, _cost(*pending), log_every_seconds=10) as update_bar:
        update_bar(0, "")
        yield on_built


@contextmanager
def _naming_dead_workers(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "KilledWorker":  # Dask has tried it on several
            raise died_too_often(name) from None
        raise


class DataWorkers(Workers, ExitStack):
    """Runs the data stage's jobs. It starts a pool once a stage has enough to do, and keeps it until the block ends."""

    def __init__(self, compute: ComputeConfig, workspace: Workspace) -> None:
        super().__init__()
        self._compute = compute
        self.count = worker_count(compute)
        self._runner: TaskRunner[Any] | None = None
        self._processes: WorkerPool | None = None  # None under Dask
        self._here: DataWorkers | None = None
        """For the work that needs this machine's files, where Dask's workers share only a bucket with it."""
        if compute.dask and workspace.store.is_remote:
            self._here = self.enter_context(DataWorkers(compute.model_copy(update={"dask": None}), workspace))

    def build(self, outputs: list[Output[Any]]) -> None:
        """Build one stage's outputs in batches. All that a source has cached shows in Prefect as one task run."""
        stage = outputs[0].job.stage
        cached = [output for output in outputs if output.cached]
        pending = [output for output in outputs if not output.cached]
        for batch in _by_source(cached):
            _task_for(batch)(lambda: False, "unchanged")
        log.info("%s: %d cached, %d to do%s", stage, len(cached), len(pending), _commonest_reason(pending))
        if not pending:
            return
        with _progress(pending) as on_built:
            if self._here:
                self._here._build_pending([output for output in pending if output.job.reads_local_files], on_built)
                pending = [output for output in pending if not output.job.reads_local_files]
            self._build_pending(pending, on_built)

    def _build_pending(self, pending: list[Output[Any]], on_built: Callable[[Output[Any]], None]) -> None:
        if self._needs_pool(pending):
            self._build_on_pool(pending, on_built)
        else:
            for batch in cut_into_batches(pending, 1):
                _task_for(batch)(partial(_build_all, batch, None, on_built), batch[0].reason)

    def run_parts(self, parts: Sequence[Callable[[], None]]) -> None:
        """Run them on the pool, inside their job's task: they are too many and too short to be tasks themselves."""
        if self._here:
            self._here.run_parts(parts)
            return
        if self.count == 1 and not self._compute.dask:
            super().run_parts(parts)
            return
        runner: Any = self._pool()
        if self._processes is None:
            with _naming_dead_workers(_PART):
                runner.client.gather([runner.client.submit(part, pure=False) for part in parts])
        else:
            threads = ThreadPoolExecutor(self.count)
            try:
                list(threads.map(partial(self._processes.call, _PART), parts))
            finally:
                threads.shutdown(wait=False, cancel_futures=True)

    def _needs_pool(self, pending: list[Output[Any]]) -> bool:
        """Whether to build these outputs on the pool, and not in this process."""
        if self._compute.dask:  # a job of size 0 refers to all units, which would be costly to send
            return any(output.job.size for output in pending)
        if self.count == 1 or len(pending) < 2:
            return False
        if self._runner is not None or self._compute.workers != "auto":
            return True
        return _cost(*pending) > _MIN_POOL_BYTES_BY_STAGE.get(pending[0].job.stage, MIN_POOL_BYTES)

    def _build_on_pool(self, pending: list[Output[Any]], on_built: Callable[[Output[Any]], None]) -> None:
        runner: Any = self._pool()
        on_dask = self._processes is None
        slots = max(self.count, sum(runner.client.nthreads().values())) if on_dask else self.count
        batches = {}
        for batch in cut_into_batches(pending, slots):
            make = partial(_build_all, batch, self._processes, None if on_dask else on_built)
            batches[runner.submit(_task_for(batch), {"make": make, "reason": batch[0].reason})] = batch
        for future in as_completed(list(batches)):
            with _naming_dead_workers(_name(batches[future])):
                future.result()
            for output in batches[future] if on_dask else ():
                on_built(output)

    def _pool(self) -> TaskRunner[Any]:
        """Return the task runner, starting it on first use."""
        if self._runner is None:
            log.info("starting %s", "Dask" if self._compute.dask else f"{self.count} workers")
            if self._compute.dask:
                self._runner = self.enter_context(self._dask_runner())
            else:  # each Prefect task is a thread that waits for a process, which so needs no Prefect
                self._runner = self.enter_context(ThreadPoolTaskRunner(max_workers=self.count))
                self._processes = new_pool(self.count)
                self.callback(self._processes.close)
        return self._runner

    def _dask_runner(self) -> TaskRunner[Any]:
        """Return a runner on the cluster that `compute.dask` names, or on a new one that listens on loopback only."""
        from prefect_dask import DaskTaskRunner

        if self._compute.dask != "local":
            return DaskTaskRunner(address=self._compute.dask)  # type: ignore[no-any-return]
        # Given no host, Dask finds its own address by way of a public one.
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
        cluster = {
            "n_workers": self.count,
            "threads_per_worker": 1,
            "processes": True,
            "silence_logs": logging.CRITICAL,
        }
        return DaskTaskRunner(cluster_kwargs=cluster | loopback)  # type: ignore[no-any-return]
