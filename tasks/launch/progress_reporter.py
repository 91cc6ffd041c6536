"""Training progress for the user, read from the run's heartbeats and logs."""

import logging
import re
import time

from ...recipes.fields import JsonDict
from ...storage.formats.jsonl_log import sample_text
from ...storage.run.attempts import Attempt, RankRecord
from ...storage.run.folder import Run
from ...storage.timing import TIMING
from ..progress import Eta, UpdateBar, console

log = logging.getLogger(__name__)


def _first_rank(attempt: Attempt | None) -> RankRecord | None:
    return next(iter(attempt.ranks()), None) if attempt else None


def describe_entry(entry: JsonDict) -> list[str]:
    """Return the lines for an entry of the metrics or the samples, without its step."""
    lines = []
    if "train/skipped" in entry:
        reason = "its loss is an outlier" if "guard/spike" in entry else "its loss or gradient is not finite"
        lines.append(f"skipped, since {reason}")
    elif "train/loss" in entry:
        lines.append(f"loss {entry['train/loss']:.3f}  {entry['speed/tokens_per_second']:,.0f} tokens/s")
    if "val/loss" in entry:
        bleu = f"  BLEU {entry['val/bleu']:.2f}" if "val/bleu" in entry else ""
        lines.append(f"validation loss {entry['val/loss']:.3f}  {entry['val/bits_per_byte']:.3f} bits/byte{bleu}")
    if scores := [f"{key.split('/')[1]} {entry[key]:.1%}" for key in entry if re.fullmatch("bench/.*/accuracy", key)]:
        lines.append(f"accuracy: {'  '.join(scores)}")
    return lines + [f"sample: {sample_text(sample)[:200]!r}" for sample in entry.get("samples", ())]


class ProgressReporter:
    """Moves the progress bar, and logs the notes, metrics and samples that a run's processes write from now on."""

    def __init__(self, run: Run, update_bar: UpdateBar) -> None:
        self.run = run
        self._update_bar = update_bar
        self._offsets = {jsonl_log: jsonl_log.size() for jsonl_log in (run.metrics, run.samples)}
        self._notes_shown = {attempt.folder: len(rank.notes) for attempt, rank in self._latest_heartbeats()}
        self._eta = Eta(run.total_steps)
        self._loss_logged_at = 0.0
        self._loss_text = ""
        self.step = run.saved_step()

    def summary(self) -> str:
        """Return one line with the step, the latest loss and the ETA."""
        return f"step {self.step:,}/{self.run.total_steps:,}  {self._loss_text}  {self._eta}".rstrip()

    def poll(self) -> None:
        """Report what is new since the last call."""
        self._eta.total = self.run.total_steps
        for attempt, rank in self._latest_heartbeats():
            for note in rank.notes[self._notes_shown.get(attempt.folder, 0) :]:
                log.info("%s: %s", attempt.title(), note)
            self._notes_shown[attempt.folder] = len(rank.notes)
            if rank.layout:
                self.step = rank.step
                self._eta.update(rank.step)
                self._update_bar(rank.step, f"step {rank.step:,}  {self._loss_text}", self._eta.total)
        for jsonl_log in self._offsets:
            for entry, offset in jsonl_log.read(self._offsets[jsonl_log]):
                self._offsets[jsonl_log] = offset
                self._log_entry(entry)

    def _latest_heartbeats(self) -> list[tuple[Attempt, RankRecord]]:
        """Return the last attempt and the last jobs, each with its first rank's heartbeat, if that has started."""
        latest = [*self.run.attempts()[-1:], *self.run.jobs()[-2:]]
        return [(attempt, rank) for attempt in latest if (rank := _first_rank(attempt))]

    def _log_entry(self, entry: JsonDict) -> None:
        """Show one entry of the metrics or the samples. The training loss is shown only now and then."""
        step = entry["step"]
        level = logging.WARNING if "train/skipped" in entry else logging.INFO
        eta = ""
        if "train/loss" in entry and level == logging.INFO:
            self._loss_text = f"loss {entry['train/loss']:.3f}"
            line_is_due = not console.is_terminal and time.monotonic() - self._loss_logged_at > TIMING.loss_line
            if step not in (1, self.run.total_steps) and not line_is_due:
                return
            self._loss_logged_at = time.monotonic()
            self._eta.update(max(step, self.step))
            eta = str(self._eta)
        for line in describe_entry(entry):
            log.log(level, "%s", f"step {step:,}/{self.run.total_steps:,}  {line}  {eta}".rstrip())
