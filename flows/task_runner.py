"""The data stage's jobs as Prefect tasks: in this process, on a process pool, or on Dask."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture, as_completed
from prefect.states import Completed
from prefect.task_runners import ThreadPoolTaskRunner

from ..recipes.training import ComputeConfig
from ..storage.cache import Output
from ..storage.timing import TIMING
from ..storage.workspace import Workspace
from ..tasks import progress
from ..tasks.data.workers import MIN_POOL_BYTES, WorkerPool, Workers, died_too_often, worker_count
from .deployed import stop_check
from .server.flush_events import remembered

log = logging.getLogger(__name__)

_MIN_POOL_BYTES_TO_PACK = 100e6  # packing alone is so fast that a pool pays off later
# A Prefect task costs as much as a few megabytes of input, and a task that is lost on Dask should not be long.
_MIN_BATCH_BYTES = 4e6
_MAX_BATCH_BYTES = 1e9
_JOB_OVERHEAD_BYTES = 1e5  # a job's files and lock cost as much as this much input
_PART_NAME = "a part of dedup"

Batch = list[Output[Any]]
"""Outputs of one stage and source, which one Prefect task builds."""
OnBuilt = Callable[[Output[Any]], None]


# lmkiln's manifests decide what is cached. Prefect's own cache would say Cached of an output that has been deleted.
@task(cache_policy=NO_CACHE, persist_result=False)
@remembered
def build(make: Callable[[], bool], reason: str) -> Any:
    """Build a batch, and end as Completed or as Cached.

    The outputs are hidden inside `make`, since Prefect and Dask would take them apart in search of futures.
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
    return sum(output.job.size + _JOB_OVERHEAD_BYTES for output in outputs)


def _by_source(outputs: list[Output[Any]]) -> list[Batch]:
    batches: dict[str, Batch] = {}
    for output in outputs:
        batches.setdefault(output.job.source, []).append(output)
    return list(batches.values())


def cut_into_batches(outputs: list[Output[Any]], workers: int) -> list[Batch]:
    """Return batches to start in turn. Each takes a share of the work that is left, so all workers end together."""
    batches: list[Batch] = []
    left = _cost(*outputs)
    for source_outputs in _by_source(sorted(outputs, key=lambda output: -output.job.size)):
        room = 0.0
        for output in source_outputs:
            if _cost(output) > room:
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


def _build_all(batch: Batch, pool: WorkerPool | None = None, on_built: OnBuilt | None = None) -> bool:
    """Build the outputs in turn, in this process or on the pool. Return whether any was still missing."""
    built = False
    for output in batch:
        built |= pool.call(_name([output]), output.build) if pool else output.build()
        if on_built:
            on_built(output)
    return built


@contextmanager
def _progress(pending: list[Output[Any]]) -> Iterator[OnBuilt]:
    """Show a stage's progress. Yield the function to call with each output that is built, from any thread."""
    check_stop = stop_check.get()  # here, since another thread has another context
    lock = Lock()
    count = 0
    done = 0.0

    def on_built(output: Output[Any]) -> None:
        nonlocal count, done
        with lock:
            check_stop()
            count += 1
            done += _cost(output)
            update_bar(done, f"{count}/{len(pending)}")

    with progress.bar(pending[0].job.stage, _cost(*pending), log_every_seconds=TIMING.loss_line) as update_bar:
        update_bar(0, "")
        yield on_built


@contextmanager
def _naming_dead_workers(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "KilledWorker":  # Dask has tried the task on several workers
            raise died_too_often(name) from None
        raise


class DataWorkers(Workers, ExitStack):
    """Runs the data stage's jobs. It starts a pool or Dask once a stage needs them, and keeps them for the block."""

    def __init__(self, compute: ComputeConfig, workspace: Workspace) -> None:
        super().__init__()
        self._compute = compute
        self._count = worker_count(compute)
        self._dask_sees_local_files = bool(compute.dask) and workspace.store.is_shared(Path.cwd())
        self._pool: WorkerPool | None = None
        # On the pool, each Prefect task is a thread that waits for a worker. So the workers need no Prefect.
        self._threads: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(max_workers=self._count)

    def build(self, outputs: list[Output[Any]]) -> None:
        """Build one stage's outputs in batches. All that a source has cached shows in Prefect as one task run."""
        cached = [output for output in outputs if output.cached]
        pending = [output for output in outputs if not output.cached]
        for batch in _by_source(cached):
            _task_for(batch)(lambda: False, "unchanged")
        stage = outputs[0].job.stage
        log.info("%s: %d cached, %d to do%s", stage, len(cached), len(pending), _commonest_reason(pending))
        if not pending:
            return
        with _progress(pending) as on_built:
            if not self._compute.dask:
                self._build_on_this_machine(pending, on_built)
            elif self._dask_sees_local_files:
                self._build_on_dask(pending, on_built)
            else:
                self._build_on_this_machine([output for output in pending if output.job.reads_local_files], on_built)
                self._build_on_dask([output for output in pending if not output.job.reads_local_files], on_built)

    def run_parts(self, parts: Sequence[Callable[[], None]]) -> None:
        """Run the parts inside their job's task, since they are too many and too short to be tasks themselves."""
        if self._dask_sees_local_files:  # the parts exchange their results through scratch files
            client = self._dask.client
            with _naming_dead_workers(_PART_NAME):
                client.gather([client.submit(part, pure=False) for part in parts])
        elif self._count > 1:
            self._started_pool().call_all(_PART_NAME, parts)
        else:
            super().run_parts(parts)

    def _build_in_this_process(self, pending: list[Output[Any]], on_built: OnBuilt) -> None:
        for batch in cut_into_batches(pending, 1):
            _task_for(batch)(partial(_build_all, batch, None, on_built), batch[0].reason)

    def _build_on_this_machine(self, pending: list[Output[Any]], on_built: OnBuilt) -> None:
        if not self._is_worth_a_pool(pending):
            self._build_in_this_process(pending, on_built)
            return
        make = partial(_build_all, pool=self._started_pool(), on_built=on_built)
        futures: list[PrefectFuture[Any]] = [
            self._threads.submit(_task_for(batch), {"make": partial(make, batch), "reason": batch[0].reason})
            for batch in cut_into_batches(pending, self._count)
        ]
        for future in as_completed(futures):
            future.result()

    def _build_on_dask(self, pending: list[Output[Any]], on_built: OnBuilt) -> None:
        if not any(output.job.size for output in pending):  # a job of size 0 refers to all units: costly to send
            self._build_in_this_process(pending, on_built)
            return
        slots = max(self._count, sum(self._dask.client.nthreads().values()))
        batches = {
            self._dask.submit(_task_for(batch), {"make": partial(_build_all, batch), "reason": batch[0].reason}): batch
            for batch in cut_into_batches(pending, slots)
        }
        for future in as_completed(list(batches)):
            with _naming_dead_workers(_name(batches[future])):
                future.result()
            for output in batches[future]:
                on_built(output)

    def _is_worth_a_pool(self, pending: list[Output[Any]]) -> bool:
        if self._count == 1 or len(pending) < 2:
            return False
        if self._pool or self._compute.workers != "auto":
            return True
        return _cost(*pending) > (_MIN_POOL_BYTES_TO_PACK if pending[0].job.stage == "pack" else MIN_POOL_BYTES)

    def _started_pool(self) -> WorkerPool:
        if self._pool is None:
            log.info("starting %d workers", self._count)
            self.enter_context(self._threads)
            self._pool = WorkerPool(self._count)
            self.callback(self._pool.close)  # it closes first, which ends any thread that still waits for it
        return self._pool

    @cached_property
    def _dask(self) -> Any:
        """The task runner on the cluster that `compute.dask` names, or on a new one that listens on loopback only."""
        from prefect_dask import DaskTaskRunner

        log.info("starting Dask")
        if self._compute.dask != "local":
            return self.enter_context(DaskTaskRunner(address=self._compute.dask))
        cluster = {
            "n_workers": self._count,
            "threads_per_worker": 1,
            "processes": True,
            "silence_logs": logging.CRITICAL,
            "host": "127.0.0.1",  # given no host, Dask finds its own address by way of a public one
            "dashboard_address": "127.0.0.1:0",
            "worker_dashboard_address": "127.0.0.1:0",
        }
        return self.enter_context(DaskTaskRunner(cluster_kwargs=cluster))
