"""Saving and loading sharded tensors, in one format for any number of ranks and either strategy.

Each rank writes `rank-NNNNN.safetensors` with some rows of each tensor. The file's `rows` metadata gives, for each
name, the first of these rows and the full tensor's number of rows. A reader copies the rows that it needs.
"""

import json
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...errors import KilnError
from ...storage import files
from ...storage.formats import manifest
from ...storage.run.attempts import Attempt
from ...storage.run.checkpoints import CheckpointManifest
from ...storage.run.folder import Run
from ..common import even_slice
from .context import DistContext
from .parallel_model import TensorShard


class Superseded(Exception):
    """A newer attempt owns the run, so this one may not commit."""


def load(folder: Path, shards: dict[str, TensorShard]) -> None:
    """Fill each shard from a checkpoint folder, which the caller has verified."""
    rows_filled = dict.fromkeys(shards, 0)
    for path in sorted(folder.glob("rank-*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for name, (stored_first, _) in json.loads(file.metadata()["rows"]).items():
                if (shard := shards.get(name)) is None:
                    continue
                stored = file.get_slice(name)
                start = max(stored_first, shard.first_row)
                stop = min(stored_first + stored.get_shape()[0], shard.first_row + len(shard.tensor))
                if start < stop:
                    rows = stored[start - stored_first : stop - stored_first]
                    shard.tensor[start - shard.first_row : stop - shard.first_row] = rows
                    rows_filled[name] += stop - start
    if missing := [name for name, count in rows_filled.items() if count != len(shards[name].tensor)]:
        raise KilnError(f"{folder} lacks {missing[0]}")


class CheckpointWriter:
    """Writes checkpoints from a thread, one at a time. All ranks must make the same calls."""

    def __init__(self, run: Run, attempt: Attempt, dist: DistContext) -> None:
        self._run = run
        self._attempt = attempt
        self._dist = dist
        self._disk_is_shared = run.store.is_shared(run.folder)
        self._has_other_nodes = dist.local_world_size < dist.world_size
        self.commits = dist.rank % (dist.world_size if self._disk_is_shared else dist.local_world_size) == 0
        """Whether this rank commits the checkpoints: it is the first of the ranks that write to one disk."""
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._host_buffers: dict[str, Tensor] = {}

    def save(
        self,
        shards: dict[str, TensorShard],
        metadata: CheckpointManifest,
        *,
        background: bool,
        on_commit: Callable[[float], None],
    ) -> None:
        """Save the shards. With `background`, copy them to the host and return while they are written.

        `on_commit` is called in the writing thread, with the seconds that the save took.
        """
        self.wait()
        began = time.monotonic()
        tensors = {}
        rows = {}
        for name, shard in shards.items():
            part = even_slice(len(shard.tensor), shard.replica, shard.replicas)  # replicas share the writing
            if part.start < part.stop:
                tensors[name] = self._copy_to_host(name, shard.tensor[part]) if background else shard.tensor[part]
                rows[name] = [shard.first_row + part.start, shard.total_rows]

        def write() -> None:
            self._write(metadata, tensors, rows)
            on_commit(time.monotonic() - began)

        self._pending = self._thread.submit(write)
        if not background:
            self.wait()

    def _copy_to_host(self, name: str, tensor: Tensor) -> Tensor:
        """Return a copy that training will not change. Buffers are reused: fresh pages cost more than the copy."""
        if name not in self._host_buffers:
            self._host_buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        return self._host_buffers[name].copy_(tensor)

    def _write(self, metadata: CheckpointManifest, tensors: dict[str, Tensor], rows: dict[str, list[int]]) -> None:
        """Write this rank's file. The checkpoint is committed once all ranks' files are on their disks."""
        dist = self._dist
        checkpoints = self._run.checkpoints
        staging_dir = checkpoints.staging_dir(metadata.step, metadata.attempt)
        path = staging_dir / f"rank-{dist.rank:05d}.safetensors"
        try:
            staging_dir.mkdir(exist_ok=True)
            save_file(tensors, path, metadata={"rows": json.dumps(rows)})
            entries = dict(dist.all_gather_object((path.name, manifest.file_entry(path)), dist.checkpoint_group))
            if self.commits:
                if not self._attempt.is_current():
                    raise Superseded
                checkpoints.commit(metadata.model_copy(update={"files": entries}))
        except (OSError, SafetensorError) as error:
            # Other ranks keep the folder: without it they would fail too, and might be taken for the cause.
            with suppress(OSError):
                path.unlink(missing_ok=True)
                if dist.world_size == 1:
                    shutil.rmtree(staging_dir)
            if not files.is_disk_full(error):
                raise
            raise files.DiskFull(
                f"the disk is full at {checkpoints.folder}, so the checkpoint of step {metadata.step} could not be "
                "written. Earlier ones are intact: make room on the disk or lower checkpoint.keep, and run again"
            ) from error
        dist.all_gather_object(None, dist.checkpoint_group)  # no rank reports a save before it is committed

    def raise_if_failed(self) -> None:
        """Raise the error of a background write that has ended, without waiting for one that has not."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Wait for any write in progress, and raise its error."""
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def wait_until_durable(self, *, in_haste: bool = False) -> None:
        """Like `wait`, and also until the checkpoints would outlive these machines."""
        self.wait()
        if self._disk_is_shared:
            return
        # Each node stores its own files. Only then can the first one add the manifests.
        for is_its_turn in (self.commits, self._dist.rank == 0 and self._has_other_nodes):
            if is_its_turn:
                self._run.store.make_durable(self._run.key, in_haste=in_haste)
            self._dist.all_gather_object(None)

    def wait_for_all_nodes(self) -> None:
        """Wait until every node can read the checkpoints."""
        if self._has_other_nodes:
            self.wait_until_durable()
        else:
            self.wait()
