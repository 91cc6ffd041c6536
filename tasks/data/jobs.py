"""Running the data stage's jobs through the cache, and recording which of them had work to do."""

from typing import Any

from pydantic import BaseModel

from ...storage.cache import Cache, Counts, Job, Output, job_of_existing_output
from ...storage.workspace import Workspace
from .workers import Workers


class JobStatus(BaseModel):
    """Whether a job's output was cached and, if not, why."""

    stage: str
    name: str
    source: str | None
    """None for a job that belongs to no single source."""
    cached: bool
    reason: str


class JobRunner:
    """Builds the outputs that the cache lacks. With no `workers` it is a dry run, which leaves them unbuilt."""

    def __init__(self, workspace: Workspace, workers: Workers | None, *, rebuild: bool = False) -> None:
        self.workspace = workspace
        self.workers = workers
        self.cache = Cache(workspace, rebuild=rebuild)
        self.statuses: list[JobStatus] = []
        self.locations: list[str] = []

    def run(self, jobs: list[Job[Counts]]) -> list[Output[Counts]]:
        """Return the outputs of some jobs of one stage."""
        outputs = [self.cache.lookup(job) for job in jobs]
        self.locations += [output.location for output in outputs]
        for output in outputs:
            job = output.job
            source = job.source if job.label.startswith(f"{job.source}: ") else None
            self.record(job.stage, job.label, source, output.cached, output.reason)
        if self.workers and outputs:
            self.workers.build(outputs)
            return self.cache.built(outputs)
        return outputs

    def run_one(self, job: Job[Counts]) -> Output[Counts]:
        return self.run([job])[0]

    def existing(self, locations: list[str], source: str) -> list[Output[Any]]:
        """Return the intact outputs that an earlier run made at these locations."""
        self.workspace.store.prefetch_manifests(locations)
        return self.run([job_of_existing_output(self.workspace.store, location, source) for location in locations])

    def record(self, stage: str, name: str, source: str | None, cached: bool, reason: str) -> None:
        """Add a job's status. A dry run also records the jobs whose cache keys it cannot compute yet."""
        self.statuses.append(JobStatus(stage=stage, name=name, source=source, cached=cached, reason=reason))
