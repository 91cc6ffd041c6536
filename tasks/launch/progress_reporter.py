"""Training progress for the user, read from the run's heartbeats and logs."""

import logging
import re
import time
from pathlib import Path

from ...recipes.fields import JsonDict
from ...storage.formats.jsonl_log import sample_text
from ...storage.run.attempts import Attempt
from ...storage.run.folder import Run
from ...storage.timing import TIMING
from ..progress import Eta, UpdateBar, console

log = logging.getLogger(__name__)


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


class Tail:
    """Keeps its place in a run's metrics, samples and notes, as `tail -f` does."""

    def __init__(self, run: Run, *, from_start: bool) -> None:
        self._offsets = {journal: 0 if from_start else journal.size() for journal in (run.metrics, run.samples)}
        self._notes_read: dict[Path, int] = {}  # by the attempt's folder

    def new_entries(self) -> list[JsonDict]:
        """Return the new metrics and samples, in the order of their writing."""
        entries = []
        for journal in self._offsets:
            for entry, offset in journal.read(self._offsets[journal]):
                self._offsets[journal] = offset
                entries.append(entry)
        return sorted(entries, key=lambda entry: entry["time"])

    def new_notes(self, attempt: Attempt) -> list[str]:
        """Return the new notes of an attempt's first rank."""
        notes = next((rank.notes for rank in attempt.ranks()), [])
        read = self._notes_read.get(attempt.folder, 0)
        self._notes_read[attempt.folder] = max(read, len(notes))
        return notes[read:]


class ProgressReporter:
    """Moves the progress bar, and logs the notes, metrics and samples that a run's processes write from now on."""

    def __init__(self, run: Run, update_bar: UpdateBar) -> None:
        self._run = run
        self._update_bar = update_bar
        self._tail = Tail(run, from_start=False)
        for attempt in self._latest_attempts():
            self._tail.new_notes(attempt)
        self._eta = Eta(run.total_steps)
        self._loss_logged_at = 0.0
        self._loss_text = ""
        self.step = run.saved_step()

    def summary(self) -> str:
        """Return one line with the step, the latest loss and the ETA."""
        return f"step {self.step:,}/{self._run.total_steps:,}  {self._loss_text}  {self._eta}".rstrip()

    def poll(self) -> None:
        """Report what is new since the last call."""
        self._eta.total = self._run.total_steps
        for attempt in self._latest_attempts():
            for note in self._tail.new_notes(attempt):
                log.info("%s: %s", attempt.title(), note)
            ranks = attempt.ranks()
            if ranks and ranks[0].layout:
                self.step = ranks[0].step
                self._eta.update(self.step)
                self._update_bar(self.step, f"step {self.step:,}  {self._loss_text}", self._eta.total)
        for entry in self._tail.new_entries():
            self._log_entry(entry)

    def _latest_attempts(self) -> list[Attempt]:
        return [*self._run.attempts()[-1:], *self._run.jobs()[-1:]]

    def _log_entry(self, entry: JsonDict) -> None:
        """Show one entry of the metrics or the samples. The training loss is shown only now and then."""
        step = entry["step"]
        level = logging.WARNING if "train/skipped" in entry else logging.INFO
        eta = ""
        if "train/loss" in entry and level == logging.INFO:
            self._loss_text = f"loss {entry['train/loss']:.3f}"
            line_is_due = not console.is_terminal and time.monotonic() - self._loss_logged_at > TIMING.loss_line
            if step not in (1, self._run.total_steps) and not line_is_due:
                return
            self._loss_logged_at = time.monotonic()
            self._eta.update(max(step, self.step))
            eta = str(self._eta)
        for line in describe_entry(entry):
            log.log(level, "%s", f"step {step:,}/{self._run.total_steps:,}  {line}  {eta}".rstrip())
