"""The jobs: a run's GPU work outside training, such as the export and the judge of a refresh."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ...errors import Stopped
from ...recipes.training import ComputeConfig
from ...storage.run.folder import Run
from . import supervisor
from .supervisor import AttemptEnded, PollStop

log = logging.getLogger(__name__)

JUDGE = "lmkiln.tasks.evaluate.judge:judge"
EXPORT = "lmkiln.tasks.evaluate.final_model:export_final_model"
SCORE = "lmkiln.tasks.studies.common_text:score_trial"
"""It exports the run too, which spares a process."""


def final_jobs(run: Run) -> list[str]:
    """Return the jobs that a trained run still needs. The export is last, since it marks the run as finished."""
    if run.lacks_scores():
        return [SCORE]
    if run.is_finished():
        return []
    return [JUDGE, EXPORT] if run.manifest.champion and run.verdict.read() is None else [EXPORT]


@dataclass(frozen=True)
class SupervisedRunner:
    """Runs jobs as training is run: in a process on this machine, watched and retried.

    A job is a function that takes a Run, and leaves its results in the run's folder.
    """

    compute: ComputeConfig
    before_each_try: Callable[[], None]
    """Mends what the job reads, such as the run's shards."""

    def run(self, job: str, run: Run, poll_stop: PollStop) -> None:
        """Run the job to its end, or raise. It is named as `module:function`, so that its process can import it."""
        while True:
            self.before_each_try()
            attempt = supervisor.run_job(run, job, self.compute, poll_stop)
            if (stop := poll_stop()) and attempt.read().ended != "finished":
                raise Stopped(f"{supervisor.title(attempt)} of {run.name} was stopped, since {stop.message}")
            try:
                supervisor.require_finished(run, attempt)
                return
            except AttemptEnded as error:
                if not error.retry:
                    raise
                log.warning("%s. Trying again", error)
