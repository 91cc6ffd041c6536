"""Every interval and time limit of lmkiln, in seconds. Tests shorten them; no recipe does.

Read a value where it is used, as `TIMING.poll`, and not at import.
"""

import json
import os
import time
from dataclasses import dataclass

VARIABLE = "LMKILN_TIMING"
"""The environment variable through which a test gives other values, as JSON, to the processes that it starts."""


@dataclass(slots=True)
class Timing:
    """The intervals and time limits, in seconds."""

    # Leases
    lease_beat: float = 5  # between two renewals of a lease
    # Without a renewal, by the file server's or the bucket's clock, before another machine calls a lease's holder gone.
    folder_lease_stale: float = 60
    folder_lease_watch: float = 15  # for which that machine still watches a folder's lease, before it takes over
    bucket_lease_stale: float = 20  # without a renewal, by the bucket's clock, before it takes over a bucket's lease
    lease_turn: float = 20  # before a process that died while taking a folder's lease stops blocking the others

    # Buckets
    bucket_patience: float = 300  # of failing requests, before lmkiln gives up
    # The same for a bucket that has never answered, since its address is probably wrong.
    bucket_first_contact: float = 5
    bucket_last_upload: float = 30  # the same for the last upload after a stop or a failure
    bucket_poll: float = 1  # between two looks at something that another machine may change
    bucket_sync: float = 5  # between two exchanges of a running run's small files
    bucket_fresh: float = 2  # for which a reader takes what it has pulled as current
    bucket_same_key: float = 1  # between two writes to one object, where the server sets that limit
    bucket_clock: float = 60  # for which a reading of the bucket's clock is carried on by this machine's
    credentials_check: float = 10  # between two times that AWS's library is asked whether a key needs renewing
    slow_upload: float = 120  # of one checkpoint's upload, before a warning
    cache_file_pin: float = 60  # for which a cached file that was just used stays in the working copy
    run_file_pin: float = 600  # the same for a run's file
    wipe: float = 60  # for which the deletion of a working copy may go on

    # Processes
    poll: float = 0.2  # between two looks at a local process or file
    rank_beat: float = 0.5  # between two heartbeats of a rank
    rank_fresh: float = 5  # for which a heartbeat makes `status` call a run without a supervisor running
    rank_silent: float = 10  # without a heartbeat, before a rank counts as gone
    # That a rank has to start, whatever the stall limit: importing torch from a cold disk is slow.
    rank_start: float = 120
    squeue: float = 30  # between two questions to Slurm about a job
    squeue_at_end: float = 3  # the same while the job is expected to end

    # Prefect and MLflow
    server_start: float = 300  # that a server has to answer for the first time
    server_grace: float = 5  # between SIGTERM and SIGKILL to a server
    server_poll: float = 5  # between two questions to a Prefect server about something that is awaited
    server_flush: float = 15  # that an embedded server has to record the last task run
    server_probe: float = 3  # for one answer to a health check
    worker_poll: float = 5  # between two times that a worker asks for flow runs
    flow_heartbeat: int = 30  # between two of Prefect's heartbeats of a flow run; Prefect takes no less
    flow_silent: float = 90  # without a heartbeat, before a flow run counts as crashed
    flow_silent_on_bucket: float = 30  # without a sign of life, before a flow run on a bucket is scheduled again
    flow_crashed: float = 45  # for which a flow run stays Crashed, before it is scheduled again
    container_grace: float = 300  # that a container has to save after SIGTERM
    prefect_update: float = 10  # between two updates of a flow run's progress
    mlflow_request: int = 20  # for one answer from an MLflow server
    mlflow_last_send: float = 30  # that the last batch of metrics may hold up the end of training
    mlflow_send: float = 5  # between two batches of metrics
    mlflow_catch_up: float = 30  # between two times that `lmkiln ui` sends MLflow what it lacks
    database_lock: float = 60  # to wait for a SQLite database that another process is writing

    # Input files
    # Before a file's `stat` is trusted: it could change again within one tick of a coarse clock.
    file_settled: float = 2
    hub_timeout: float = 30  # for one answer from the Hub
    remote_file_silence: float = 120  # without a byte from a web server or the Hub, before connecting again
    remote_file_retry: float = 0.5  # before a failed fetch is first tried again; it doubles each time
    remote_file_patience: float = 900  # of waiting for a server that asks lmkiln to come back later
    page_extraction: float = 5  # that extracting the text of one web page may take

    # The terminal
    # Of the recent past whose pace an ETA follows, so that it adapts when the machine's load changes.
    eta_window: float = 60
    loss_line: float = 10  # between two lines of the training loss, where there is no terminal to show a bar


TIMING = Timing(**json.loads(os.environ.get(VARIABLE, "{}")))


class Stopwatch:
    """Measures the time since it was made, and never too little.

    The monotonic clock stands still while a machine sleeps, and the wall clock can be set back, so it reads both.
    """

    def __init__(self) -> None:
        self._wall = time.time()
        self._monotonic = time.monotonic()

    def seconds(self) -> float:
        return max(time.time() - self._wall, time.monotonic() - self._monotonic)
