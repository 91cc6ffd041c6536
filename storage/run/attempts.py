"""Attempts: the launches of a run's processes, each with a folder.

The supervisor writes `attempt.json` there, and each rank `rank-N.json`. A job outside training, such as the export, is
an attempt of one rank, and is numbered apart.
"""

import os
import socket
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel

from ...recipes.training import Precision
from ..json_record import JsonRecord, StopRequest, nothing
from ..store import Store
from ..upgrade import RunRecord

Fault = Literal["hardware fault", "network fault", "storage fault"]
Cause = Literal["finished", "preempted", "killed", "stalled", "out of memory", "diverged", "error", "cancelled", Fault]
RETRIED: tuple[Cause, ...] = ("preempted", "killed", "stalled", *get_args(Fault))
"""The causes after which a new attempt starts by itself."""
FAILURES: tuple[Cause, ...] = ("out of memory", "diverged", "error")
"""The causes that a new attempt would meet again."""
_RESERVE_BYTES = 2**16


@dataclass(frozen=True)
class Ending:
    """How an attempt or a rank ended. `reason` and `advice` are for the user; code decides by the other fields."""

    cause: Cause
    reason: str = ""
    advice: str = ""
    bad_input: bool = False
    """Whether the recipe or the data is at fault."""
    damaged_output: str | None = None
    """The key of the cached output whose shard could not be read."""

    @property
    def message(self) -> str:
        return f"{self.reason}. {self.advice}" if self.advice else self.reason


class ExecutionConfig(BaseModel):
    """The recipe's `compute` section with every `auto` resolved. Records store it under the name `layout`."""

    device: Literal["cpu", "cuda"]
    ranks: int
    strategy: Literal["ddp", "fsdp"]
    precision: Precision
    micro_batch_size: int
    threads: int
    compile: bool = False
    attention: Literal["sdpa", "flash"] = "sdpa"
    recompute: bool = False
    """Whether activation checkpointing is on."""
    gpu_bytes: int = 0
    """The GPU memory that a rank may use."""
    shards: int = 1
    """How many ranks share one copy of the model."""

    def uses_memory_like(self, other: "ExecutionConfig") -> bool:
        """Whether a micro-batch that fitted the other's GPUs fits these."""
        unrelated = {"threads", "micro_batch_size"}
        return self.model_dump(exclude=unrelated) == other.model_dump(exclude=unrelated)

    def __str__(self) -> str:
        ranks = f"{self.ranks} {self.device} ranks under {self.strategy}" if self.ranks > 1 else f"1 {self.device} rank"
        if 1 < self.shards < self.ranks:
            ranks += f" in {self.shards} shards"
        parts = [ranks, self.precision, f"micro-batch {self.micro_batch_size}", f"{self.threads} thread(s)"]
        if self.compile:
            parts.append("compiled")
        if self.attention == "flash":
            parts.append("flash-attn")
        return ", ".join(parts)


class _EndingRecord(BaseModel, extra="forbid"):
    ending: Ending | None = None
    ended_at: float | None = None

    @property
    def ended(self) -> Cause | None:
        """The cause of the ending, or None while none is recorded."""
        return self.ending.cause if self.ending else None


class RankRecord(_EndingRecord):
    """A rank's heartbeat, which it writes about twice a second."""

    rank: int
    host: str
    pid: int
    beat: float = 0
    """When the record was written."""
    ticks: int = 0
    """A progress counter, raised at each micro-batch. It stands still in a rank that is alive but hangs."""
    step: int = 0
    resumed_from: int | None = None
    saved_step: int | None = None
    save_seconds: float | None = None
    save_pause_seconds: float | None = None
    """How long the last save held up training."""
    layout: ExecutionConfig | None = None
    """The resolved `compute` settings, set once the rank is ready to train."""
    notes: list[str] = []
    """Messages for the supervisor to show."""

    def is_alive(self, within_seconds: float) -> bool:
        """Whether the rank has a recent heartbeat and, if it is on this machine, a process."""
        if self.ended or time.time() - self.beat > within_seconds:
            return False
        try:
            if self.host == socket.gethostname():
                os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True


class AttemptRecord(_EndingRecord):
    """The supervisor's record of an attempt."""

    job: str | None = None
    """The name of a job outside training, such as `export`."""
    started: float = 0
    from_step: int = 0
    """The latest checkpoint when the attempt began."""
    to_step: int | None = None
    """The latest checkpoint when it ended."""
    rendezvous: str | None = None
    """The `host:port` at which several nodes meet."""
    agent: int | None = None
    """The process id of the first node's agent."""
    gave_up: bool = False
    """Whether this attempt used up `compute.max_retries`."""
    log_bytes: dict[str, int] = {}
    """The size of the metrics and the samples log when it ended, by name. A log that is shorter has been cut."""


class Attempt:
    """An attempt's folder, through which its supervisor and its ranks talk, on whatever machines they are."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._record = RunRecord(store, f"{key}/attempt.json", derive=self._without_record)
        self._stop = StopRequest(store, f"{key}/stop.json")
        self.key = key
        self.folder = store.path(key)
        self.number = int(self.folder.name)
        self.kind = self.folder.parent.name.removesuffix("s")  # `attempt` or `job`
        # On one node, torchrun and the ranks rendezvous through these files, so that nothing listens on a port.
        self.agent_rendezvous_file = self.folder / "agent.store"
        self.rank_rendezvous_file = self.folder / "ranks.store"

    @classmethod
    def begin(cls, store: Store, folder_key: str) -> "Attempt":
        """Create the next attempt in a run's `attempts` or `jobs`, which fences off all earlier ones there."""
        key = store.begin_attempt(folder_key)
        store.write(f"{key}/reserve", os.urandom(_RESERVE_BYTES), durable=False)
        return cls(store, key)

    def _without_record(self) -> dict[str, float]:
        """Return what is known without `attempt.json`. It is then as if the supervisor had died: the ranks tell."""
        return {"started": min((rank.beat for rank in self.ranks()), default=0)}

    def _heartbeat(self, key: str) -> JsonRecord:
        return RunRecord(self._store, key, derive=nothing)

    def _heartbeats(self) -> list[JsonRecord]:
        return [self._heartbeat(key) for key in self._store.list_written(self.key, "rank-*.json")]

    def records(self) -> list[JsonRecord]:
        return [*self._heartbeats(), self._record]

    def release_reserve(self) -> None:
        """Free the disk space that `begin` set aside, so that the ending can be recorded on a full disk."""
        self._store.delete(f"{self.key}/reserve")

    def exists(self) -> bool:
        return self._store.exists(self.key)

    def numbered(self, number: int) -> "Attempt":
        """Return another attempt of the same kind and run, whether or not it exists."""
        return Attempt(self._store, f"{self.key.rpartition('/')[0]}/{number:04d}")

    def is_replaced(self) -> bool:
        return self.numbered(self.number + 1).exists()

    def is_current(self) -> bool:
        """Whether the attempt may still write: it is the newest, and has not been declared over."""
        return not self.is_replaced() and self.read().ending is None

    def read(self) -> AttemptRecord:
        return AttemptRecord(**self._record.read({}))

    def update(self, **fields: object) -> None:
        """Change some fields of the supervisor's record."""
        self._record.write(AttemptRecord.model_validate(self._record.read({}) | fields).model_dump())

    def title(self) -> str:
        """Return the attempt's name in messages: `attempt 2`, or a job's, such as `the export`."""
        job = self.read().job
        return f"the {job}" if job else f"attempt {self.number}"

    def log_file(self, node: int = 0) -> Path:
        """Return the file that takes the output of the attempt's processes on one node."""
        name = f"{self.kind}-{self.number}-node-{node}" if node else f"{self.kind}-{self.number}"
        return self.folder.parent.parent / "logs" / f"{name}.log"

    def log_files(self) -> list[Path]:
        """Return the log files of all nodes."""
        first = self.log_file()
        return [first, *sorted(first.parent.glob(f"{first.stem}-node-*.log"))]

    def request_stop(self, reason: str) -> None:
        """Ask the ranks to save and stop. A later request does not overwrite the reason."""
        if self._stop.read() is None:
            self._stop.write({"reason": reason}, durable=False)

    def stop_request(self) -> str | None:
        """Return the reason, if a stop has been requested."""
        reason: str | None = self._stop.read({}).get("reason")
        return reason

    def ranks(self) -> list[RankRecord]:
        """Return the latest heartbeat of each rank that has started, in rank order."""
        records = (heartbeat.read() for heartbeat in self._heartbeats())
        return sorted((RankRecord(**record) for record in records if record), key=lambda record: record.rank)

    def write_heartbeat(self, record: RankRecord) -> None:
        record.beat = time.time()
        self._heartbeat(f"{self.key}/rank-{record.rank}.json").write(record.model_dump(), durable=False)

    def ending(self) -> Ending:
        """Return how an attempt that is over ended: as its supervisor has recorded, or else as its ranks tell."""
        return self.read().ending or self.ending_from_ranks()

    def ending_from_ranks(self) -> Ending:
        """Work out why the attempt ended, from the ranks' own records.

        torchrun cannot tell: it exits 1 for preemption and bugs alike, and stops healthy ranks when one fails.
        So the order is: the earliest error or fault; finished; a rank that died silently; and only then a lost
        connection, which any of those causes in the other ranks.
        """
        ranks = self.ranks()
        by_time = sorted(ranks, key=lambda rank: rank.ended_at or 0)
        endings = {rank.rank: rank.ending for rank in by_time if rank.ending}
        for number, ending in endings.items():
            if ending.cause in (*FAILURES, "hardware fault", "storage fault"):
                concerns_all = len(ranks) == 1 or ending.cause == "diverged"
                return ending if concerns_all else replace(ending, reason=f"rank {number}: {ending.reason}")
        if ranks and ranks[0].ended == "finished":  # it says so only after the last checkpoint is committed
            return Ending("finished")
        if silent := [str(rank.rank) for rank in ranks if rank.ending is None]:
            return Ending("killed", f"rank {', '.join(silent)} died without reporting a cause")
        for cause in ("network fault", "killed", "preempted"):
            for ending in endings.values():
                if ending.cause == cause:
                    return ending
        return Ending("killed", "it ended before any rank had started")
