"""The training loop. Every rank runs it, and makes the same decisions at the same steps."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple, NoReturn

import torch

from ...errors import KilnError
from ...recipes.schema import Recipe
from ...storage.formats import manifest
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.attempts import Attempt, ExecutionConfig
from ...storage.run.checkpoints import CheckpointManifest, TrainerState
from ...storage.run.folder import Run
from ..common import derive_seed
from ..data.batch import Batch
from ..data.budget import mean_epochs
from ..data.loader import Inputs, StepBatches
from ..distributed import checkpoint, hardware
from ..distributed.context import DistContext
from ..distributed.machines import these_machines
from ..distributed.memory import MemoryModel
from ..distributed.parallel_model import DTYPES, ParallelModel, TensorShard
from ..hf import convert
from ..hf.sharded_base import read_base_into_shards
from ..models import build_model
from ..models.loading import Loading, Purpose
from ..models.pretrained import HFCausalLM
from ..nn.loss import LossSums
from ..objectives.benchmark import RunBenchmarks
from ..objectives.registry import build_objective
from ..objectives.scorer import CutShort, Scorer
from ..optim import spike_guard
from ..optim.lr_schedule import lr_factor
from ..optim.optimizer import Optimizer
from .data import RunData
from .evaluation_schedule import count_evaluation, eval_interval, has_run_out_of_patience
from .heartbeat import Heartbeat
from .metrics import Profiler, ThroughputMeter
from .micro_batch_search import find_micro_batch_size
from .reference import Reference


class Diverged(KilnError):
    """The loss is no longer finite, and a retry would meet the same."""


class _PendingStep(NamedTuple):
    """A finished step whose metrics are still scalars on the device."""

    step: int
    tokens: int
    metrics: LossSums


class Trainer:
    """One attempt at a run on one rank: from the last intact checkpoint to the run's end, or to a stop."""

    def __init__(self, run: Run, attempt: Attempt, recipe: Recipe, dist: DistContext, heartbeat: Heartbeat) -> None:
        self.run = run
        self.attempt = attempt
        self.dist = dist
        self.heartbeat = heartbeat
        self.checkpoints_to_average = recipe.checkpoint.average if recipe.task == "translation" else 0

        self.step = dist.from_rank_0(self._find_resume_step() if dist.rank == 0 else 0)
        saved = manifest.require(run.checkpoints.fetch(self.step), CheckpointManifest) if self.step else None
        self.objective = build_objective(recipe, TextTokenizer(run.fetch_tokenizer()), run.fetch_base())
        self._follow(recipe)
        self.execution, self.model = self._build_model()
        self.optimizer = self._new_optimizer()
        self.checkpoint_writer = checkpoint.CheckpointWriter(run, attempt, dist)

        self.state = saved.trainer_state() if saved else TrainerState()
        self.saved_step = self.step
        self.best_score = min(run.checkpoints.scores().values(), default=math.inf)
        self.pending: list[_PendingStep] = []
        self.stopping = False
        self._prepare_weights(saved.layout if saved else None)
        self._report_ready()
        self._start_clocks()

    def _new_optimizer(self) -> Optimizer:
        return Optimizer(self.model, self.recipe.train, scale_loss=self.execution.precision == "fp16")

    def _start_clocks(self) -> None:
        self.meter = ThroughputMeter(self.dist, self.execution, self.model.model.flop_costs(), self.run.folder)
        self.saved_at = time.monotonic()

    def _follow(self, recipe: Recipe) -> None:
        """Take the length, the batches and the evaluations from a recipe whose `train` section is resolved."""
        assert recipe.train.steps is not None
        self.recipe = recipe
        self.total_steps = recipe.train.steps
        self.epochs = mean_epochs(recipe, self.run.dataset(), self.total_steps)
        self.eval_every = eval_interval(recipe, self.total_steps, self.epochs)
        self.data = RunData(self.run, recipe, self.objective, self.step + 1)
        self.benchmarks = RunBenchmarks(self.run, recipe, self.objective, self.eval_every)

    def start_over(self, recipe: Recipe) -> None:
        """Go back to step 0 under a recipe with another `train` section. The weights stay as they are."""
        self.data.close()
        self.step = 0
        self._follow(recipe)
        del self.optimizer  # first, so that the device never holds two
        self.optimizer = self._new_optimizer()
        self.state = TrainerState()
        self.pending = []
        self._start_clocks()

    def step_batches(self) -> closing[StepBatches]:
        """Open the objective's source of this rank's batches."""
        return closing(self.objective.step_batches(self.data.batches, self.model, self.execution.micro_batch_size))

    @contextmanager
    def evaluating(self) -> Iterator[Scorer]:
        """Put the model in eval mode for the block. A request to stop may end the block early."""
        with self.model.evaluating(), suppress(CutShort):
            yield Scorer(self.model, self.execution.micro_batch_size, self.should_continue)

    def train(self) -> bool:
        """Run the loop. Return True if the run reached its end, and False if it saved and stopped."""
        recipe = self.recipe
        self._evaluate_saved_step()
        if not self.step and (self.run.manifest.continues or self.run.has_init_model()):
            with self.meter.timing("excluded"):
                self._evaluate()  # the baseline of a run that starts from trained weights

        profiler = Profiler(recipe.tracking.profile_step, self.run, self.dist.rank)
        with closing(self.data), self.step_batches() as batches, closing(profiler):
            while not self._is_at_end() and self.should_continue():
                self.step += 1
                with self.meter.timing("excluded"):
                    profiler.before_step(self.step)
                with self.meter.timing("data"):
                    batch, micro_batches = batches.get(self.step)
                self.train_step(batch, micro_batches)
                self.heartbeat.record.step = self.step

                self.checkpoint_writer.raise_if_failed()
                overdue = self.dist.any_rank(time.monotonic() - self.saved_at > 60 * recipe.checkpoint.every_minutes)
                save_due = overdue or self._is_scheduled(None)
                # Scoring the whole benchmarks may take long, so the last step is saved before it is evaluated.
                eval_due = self._is_due(self.eval_every) and not (self.step == self.total_steps and self.benchmarks)
                review_due = self.step % spike_guard.REVIEW_EVERY == 0
                if save_due or eval_due or review_due or self._log_due():
                    self.flush_metrics()
                if review_due and self.state.spikes_in_a_row >= recipe.train.guard.patience:
                    self._roll_back_or_accept()
                if self._may_be_diverging():
                    continue
                with self.meter.timing("excluded"):
                    score = self._evaluate() if eval_due else None
                    if save_due or self._is_scheduled(score):
                        self._save(score)

        self.flush_metrics()
        if self.step > self.saved_step:
            self._save(None)
        self.checkpoint_writer.wait_until_durable(in_haste=self.stopping)
        if not self.stopping and self._evaluate_saved_step():
            self.checkpoint_writer.wait_until_durable(in_haste=self.stopping)
        if not self.stopping and self.step < self.total_steps and self.dist.rank == 0:
            self.run.early_stop.write({"step": self.step})
            self.heartbeat.add_note(f"stopping at step {self.step:,}, since the validation score only gets worse")
        return not self.stopping

    def train_step(self, batch: Batch, micro_batches: list[Inputs]) -> None:
        """Accumulate the gradient over this rank's micro-batches, and let the optimizer apply or skip it."""
        # Dropout is seeded by the step, so that no checkpoint needs a generator's state.
        seed = derive_seed(self.recipe.seed, "dropout", self.step, self.dist.rank)
        set_seed = torch.cuda.manual_seed if self.execution.device == "cuda" else torch.default_generator.manual_seed
        set_seed(seed)
        local_metrics: LossSums = {}
        shapes = {inputs["tokens"].shape for inputs in micro_batches}
        has_fixed_shapes = self.recipe.task_spec.static_shapes and not batch.row_length and len(shapes) == 1
        for inputs in micro_batches:
            with self.model.micro_batch(is_last=inputs is micro_batches[-1], has_fixed_shapes=has_fixed_shapes):
                loss, shares = self.objective.loss(self.model, inputs, batch)
                self.optimizer.backward(loss)
            for name, share in shares.items():
                local_metrics[name] = local_metrics.get(name, 0) + share
            self.heartbeat.mark_progress()
        self.state.tokens += batch.global_targets
        self.meter.add(batch)
        metrics = self.optimizer.step(local_metrics, self.lr_at(self.step))
        self.pending.append(_PendingStep(self.step, self.state.tokens, metrics))
        self.state.evaluated = False

    def flush_metrics(self) -> None:
        """Copy the pending steps' metrics to the host, log them, and count skipped steps. This waits for the device."""
        if not self.pending:
            return
        pending = self.pending
        self.pending = []
        state = self.state
        table = torch.stack([torch.stack(list(step.metrics.values())) for step in pending]).tolist()
        for (step, tokens, metrics), values in zip(pending, table, strict=True):
            names = (name if "/" in name else f"train/{name}" for name in metrics)
            entry = dict(zip(names, values, strict=True)) | {"train/lr": self.lr_at(step), "train/tokens": tokens}
            non_finite = entry.pop("train/skipped")
            is_spike = entry.pop("guard/spike")
            state.skipped_in_a_row = state.skipped_in_a_row + 1 if non_finite else 0
            state.spikes_in_a_row = state.spikes_in_a_row + 1 if is_spike else 0
            if is_spike:
                self._log(step, entry | {"train/skipped": 1, "guard/spike": 1})
            elif non_finite:
                self._log(step, entry | {"train/skipped": 1})
            elif step == self.step and self._log_due():
                with self.meter.timing("logging"):
                    self._log(step, entry | self.meter.read_and_reset())
            if state.skipped_in_a_row >= min(self.recipe.train.max_skipped, self.total_steps):
                self._raise_diverged(
                    f"the loss or gradient was not finite in {state.skipped_in_a_row} steps in a row, up to {step}"
                )

    def lr_at(self, step: int) -> float:
        train = self.recipe.train
        return float(train.optimizer.lr) * lr_factor(train.schedule, step, self.total_steps)

    def should_continue(self) -> bool:
        """Return False on all ranks, from the moment that any of them is asked to stop. All ranks must call it."""
        self.heartbeat.mark_progress()
        if not self.stopping:
            self.stopping = self.dist.any_rank(self.heartbeat.stop_reason is not None)
        return not self.stopping

    def _roll_back_or_accept(self) -> None:
        """End a run of loss spikes: restore healthy weights while the step and the data go on, or accept the level."""
        state = self.state
        target = None
        if state.rollbacks < self.recipe.train.guard.rollbacks:
            self.checkpoint_writer.wait_for_all_nodes()
            if self.dist.rank == 0:
                target = spike_guard.rollback_step(self.run.checkpoints, self.step - state.spikes_in_a_row + 1)
            target = self.dist.from_rank_0(target)
        if target:
            self._load(target)
            state.rollbacks += 1
        else:
            self.optimizer.spike_guard.reset()
        state.spikes_in_a_row = 0
        self._log(self.step, {"guard/rolled_back_to": target} if target else {"guard/accepted": 1})
        outcome = f"restored the weights of step {target:,}" if target else "accepted it as the new level"
        self.heartbeat.add_note(f"the loss stayed high up to step {self.step:,}; {outcome}")

    def _evaluate(self) -> float | None:
        """Log validation metrics, benchmarks and samples, and return the score. A stop cuts it short, with no score."""
        with self.evaluating() as scorer:
            metrics = self.objective.evaluate(scorer, self.data.eval_sets)
            if not math.isfinite(metrics.get("val/loss", 0)):
                self._raise_diverged(f"the validation loss at step {self.step} is not finite")
            metrics |= self.benchmarks.evaluate(scorer, in_full=self.step == self.total_steps)
            samples = self.objective.samples(scorer, self.recipe.eval)
        if self.stopping:  # the block may have ended early, without its results
            return None
        if metrics:
            self._log(self.step, metrics)
        if samples and self.dist.rank == 0:
            self.run.samples.append(self.step, self.attempt.number, {"samples": samples})
        self.state.evaluated = True
        score = self.objective.checkpoint_score(metrics)
        if self.step and score is not None:
            count_evaluation(self.state, score, self.best_score)
        return score

    def _evaluate_saved_step(self) -> bool:
        """Evaluate the saved step, if its evaluation was cut short or put off. Return whether it was due.

        This way the best checkpoint is the same as in a run that was never stopped.
        """
        if not self.step or not self._is_due(self.eval_every) or self.state.evaluated or self._may_be_diverging():
            return False
        score = self._evaluate()
        if self.state.evaluated and self.dist.rank == 0:
            fields = self.state.model_dump() | {"score": score, "scheduled": self._is_scheduled(score)}
            manifest.amend(self.run.checkpoints.fetch(self.step), **fields)
        if score is not None:
            self.best_score = min(self.best_score, score)
        return True

    def _save(self, score: float | None) -> None:
        """Save a checkpoint of this step. Older ones are pruned once it is committed, unless the step was skipped."""
        config = self.recipe.checkpoint
        record = self.heartbeat.record
        metadata = CheckpointManifest(
            step=self.step,
            attempt=self.attempt.number,
            score=score,
            milestone=self._at_milestone(),
            scheduled=self._is_scheduled(score),
            layout=self.execution,
            length=self.run.length.read(),
            **self.state.model_dump(),
        )

        def on_commit(seconds: float) -> None:
            record.saved_step = metadata.step
            record.save_seconds = seconds
            if self.checkpoint_writer.commits and metadata.healthy:
                targets = spike_guard.TARGETS if self.recipe.train.guard.rollbacks else 0
                self.run.checkpoints.prune(config.latest_kept, config.keep_every, self.checkpoints_to_average, targets)

        began = time.monotonic()
        background = config.background and not self.stopping and not self._is_at_end()
        self.checkpoint_writer.save(self._checkpoint_tensors(), metadata, background=background, on_commit=on_commit)
        self.saved_step = self.step
        self.saved_at = time.monotonic()
        record.save_pause_seconds = self.saved_at - began
        if score is not None:
            self.best_score = min(self.best_score, score)

    def _load(self, step: int) -> None:
        """Load the weights and the optimizer state of a verified checkpoint."""
        folder = self.run.checkpoints.fetch(step)
        shards = self._checkpoint_tensors()
        if manifest.require(folder, CheckpointManifest).layout.precision != "fp16":  # then it has no loss scale
            shards = {name: shard for name, shard in shards.items() if not name.startswith("loss_scale/")}
        checkpoint.load(folder, shards)
        if step in (0, self.run.manifest.remixed_at):  # a refresh's or a fork's new mixture has another normal loss
            self.optimizer.spike_guard.reset()

    def _checkpoint_tensors(self) -> dict[str, TensorShard]:
        return self.model.model_state() | self.optimizer.state()

    def _find_resume_step(self) -> int:
        """Clean up after a crash, and return the newest intact checkpoint's step; 0 for a run that never saved."""
        run = self.run
        run.checkpoints.remove_staging_dirs()
        run.metrics.repair()
        run.samples.repair()
        step = run.checkpoints.recover_latest(self.heartbeat.add_note)
        has_saved = any(past.read().to_step for past in run.attempts())
        has_folders = bool(run.checkpoints.steps())
        if step is not None or not (has_saved or has_folders):
            return step or 0
        note = None if has_folders else run.store.explain_missing("the earlier attempts' checkpoints")
        if note is None:
            raise KilnError(
                f"none of the checkpoints in {run.location}/checkpoints is usable. Restore one from a backup, or, "
                f"to start again from step 0, delete {run.location} or give the recipe a new name"
            )
        self.heartbeat.add_note(note)
        return 0

    def _build_model(self) -> tuple[ExecutionConfig, ParallelModel]:
        """Resolve `compute` as rank 0 sees it, and build the model for that, under DDP or FSDP."""
        recipe = self.recipe
        base_dir = self.run.fetch_base()
        memory = MemoryModel(recipe, build_model(recipe.model, base_dir))
        execution = self.dist.from_rank_0(hardware.resolve_execution(recipe, these_machines(recipe.compute), memory))
        hardware.configure_torch(recipe.compute, execution)
        hardware.configure_allocator(execution.strategy)
        purpose: Purpose = "shards" if execution.shards > 1 else "training"
        loading = Loading(self.dist.device, DTYPES[execution.precision], purpose, self.run.fetch_tokenizer())
        model = build_model(recipe.model, base_dir, loading)
        model.set_activation_checkpointing(recipe.compute.activation_checkpointing)
        self.objective.configure(model, recipe)
        has_named_strategy = recipe.compute.strategy != "auto" and torch.distributed.is_initialized()
        return execution, ParallelModel(model, self.dist, execution, wrap_one_rank=has_named_strategy)

    def _prepare_weights(self, previous: ExecutionConfig | None) -> None:
        """Load the step's weights. If the reference has examples left to score, load the starting weights before."""
        frozen = self.objective.frozen_models.get("reference")
        reference = Reference(self.run, self.recipe, self.execution.precision, self.dist) if frozen else None
        first_loaded = 0 if reference and reference.lacking else self.step
        self._load_or_init_weights(first_loaded)
        self._fit_to_device(previous)
        if frozen and reference:
            reference.fill(frozen, self.model, self.execution.micro_batch_size, self.heartbeat)
        if first_loaded != self.step:
            self._load(self.step)

    def _load_or_init_weights(self, step: int) -> None:
        has_checkpoint = bool(step or self.run.manifest.continues)
        if isinstance(model := self.model.model, HFCausalLM) and model.unread_weights:
            read_base_into_shards(model, self.run.fetch_init_model(), self.model, frozen_only=has_checkpoint)
        if has_checkpoint:
            self._load(step)
        elif self.recipe.model.init_from:
            convert.load_weights(self.run.fetch_init_model(), self.model)
        else:
            self.model.init_weights(self.recipe.seed)

    def _fit_to_device(self, previous: ExecutionConfig | None) -> None:
        """Search for the micro-batch size on a GPU, unless the previous attempt's still holds; then compile."""
        recipe = self.recipe
        execution = self.execution
        is_searched = hardware.searches_micro_batch(recipe, execution)
        if is_searched and previous and execution.uses_memory_like(previous):
            execution.micro_batch_size = previous.micro_batch_size  # a search may vary, and the size affects rounding
        elif is_searched:
            template = self.data.dataset.batch(1, self.dist.rank, self.dist.world_size)
            size = find_micro_batch_size(self.model, self.objective, template, recipe.row_length, execution.gpu_bytes)
            execution.micro_batch_size = size
        if execution.compile:
            self.model.compile()

    def _report_ready(self) -> None:
        """Tell the supervisor where and how training starts. From now on, a stop waits for a checkpoint."""
        record = self.heartbeat.record
        record.step = record.resumed_from = self.step
        record.layout = self.execution
        action = f"resuming from step {self.step}" if self.step else "starting"
        self.heartbeat.add_note(f"{action} on {self.execution}")
        self.heartbeat.write()

    def _raise_diverged(self, symptom: str) -> NoReturn:
        self.checkpoint_writer.wait()
        raise Diverged(symptom)

    def _may_be_diverging(self) -> bool:
        """Whether several steps in a row were not finite, so that nothing is evaluated or saved. One is routine."""
        return self.state.skipped_in_a_row > 1 and self.step < self.total_steps

    def _is_at_end(self) -> bool:
        return self.step >= self.total_steps or has_run_out_of_patience(self.recipe, self.state)

    def _is_scheduled(self, score: float | None) -> bool:
        """Whether this step is saved in any case: by its number, as the last, or for its score."""
        worth_keeping = score is not None and (score < self.best_score or self.checkpoints_to_average > 1)
        return worth_keeping or self._is_at_end() or self._is_due(self.recipe.checkpoint.every) or self._at_milestone()

    def _is_due(self, every: int) -> bool:
        """Whether the step is a multiple of `every`, or the last."""
        return self.step % every == 0 or self.step == self.total_steps

    def _log_due(self) -> bool:
        return self.step == 1 or self._is_due(self.recipe.tracking.log_every)

    def _at_milestone(self) -> bool:
        keep_every = self.recipe.checkpoint.keep_every
        return keep_every is not None and self.step % keep_every == 0

    def _log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.dist.rank == 0:
            self.run.metrics.append(step, self.attempt.number, metrics)
