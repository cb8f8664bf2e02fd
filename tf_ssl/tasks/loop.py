"""Carries out a task, from its start or its last checkpoint: trains, scores and saves."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from tf_ssl.core.budget import Budget
from tf_ssl.core.messages import duration_text, log, names_text
from tf_ssl.evaluation.inference import Batched
from tf_ssl.evaluation.verdict import Scores
from tf_ssl.report import pictures, reporting
from tf_ssl.report.wording import score_text
from tf_ssl.runs import directory, manifest, models, request
from tf_ssl.runs.config import DistillationConfig, PretrainingConfig, names_read_by
from tf_ssl.tasks import defaults, initial_encoder, steps
from tf_ssl.tasks.task import Evaluator, Task
from tf_ssl.training import fitting, workers
from tf_ssl.training.callbacks import MetricsLog, Progress, StepTimer, TimeLimit
from tf_ssl.training.checkpoints import Checkpointing

_FEWEST_SHOWN, _FEWEST_STEPS = 150, 10
_SECONDS_TO_REPORT, _MOST_PICTURED = 5, 4000  # images that the model sees again for the report
_MOST_FOR_SCORING = 0.05  # share of a timed run; four times that where scores choose the weights
_FOR_LESS_MEMORY = (
    "In a new `run_dir`, lower `batch_size`, or give the same one with a higher `accumulate`."
)


class _Length(NamedTuple):
    steps: int
    evaluations: int
    seconds: float | None = None  # still to go, if it took a trial to choose the steps
    budget: Budget = Budget()  # up to the last step


def train(task: Task[Any], budget: Budget) -> dict[str, Any]:
    """Writes the run directory and returns its summary. Its minutes count from `budget.began`."""
    _announce(task)
    with steps.failures_explained(task.request.run_dir, task.devices, _FOR_LESS_MEMORY):
        summary = _train(task, budget)
        workers.from_each(task.devices.strategy, 0)  # the others wait for the chief's export
    return summary


def _train(task: Task[Any], budget: Budget) -> dict[str, Any]:
    config, run_dir = task.config, task.request.run_dir
    is_chief, is_dense = workers.is_chief(task.devices.strategy), config.entry.family == "dense"
    model = steps.new_model(task.model, config, task.devices)
    if model.encoder.weights and not (model.encoder.trainable_weights or is_dense):
        log.info("The encoder was saved with trainable=False, so only the heads will learn.")
    evaluator = task.evaluator(model)
    embeddings = None if is_dense else _embeddings_to_show(model, task)

    length = _choose_length(task, budget, evaluator)
    estimate = f", about {duration_text(length.seconds)} to go" if length.seconds else ""
    epochs = length.steps / task.steps_per_epoch
    log.info(f"Length:    {length.steps:,} steps, {epochs:,.1f} epochs{estimate}")
    if is_chief:
        _write_what_is_missing(task, length)
    steps.compile(model, config, task.devices, length.steps)

    metrics, timer = MetricsLog(run_dir, writes=is_chief), StepTimer(config.accumulate)
    limit = TimeLimit(length.steps, length.budget, config.accumulate)
    progress = Progress(metrics, timer, limit, config.batch_size, bool(length.seconds))
    checkpoints = Checkpointing(run_dir / "checkpoints", config.checkpoint_seconds)
    evaluations = _Evaluations(
        evaluator,
        metrics,
        limit,
        length.evaluations,
        lambda: progress.is_finite and checkpoints.save(),
    )
    callbacks = model.required_callbacks([timer, limit, progress, checkpoints, evaluations])

    is_resumed = checkpoints.open(model, [*callbacks, metrics, evaluator.best])
    resumed_from_step = limit.steps_done
    metrics.start()
    if is_resumed:
        log.info(f"Resuming from step {resumed_from_step:,}.")
    else:
        evaluations.record(0, evaluator.before)
    with checkpoints.watching():
        steps.fit(model, config, task.train, limit.batches_left, callbacks)
        diverged = not (progress.is_finite and checkpoints.save())
    if skipped := limit.skipped:
        log.info(f"The machine slowed down, so {skipped:,} steps were left out to end on time.")
    if diverged:
        checkpoints.roll_back()
    evaluations.record(steps_kept := fitting.steps_done(model), evaluator.progress())

    summary = {
        "images": len(task.inputs["data"].splits["train"]),
        "images_trained_on": len(task.train),
        "steps": steps_kept,
        "resumed_from_step": resumed_from_step,
        "diverged_at_step": progress.first_bad_step if diverged else None,
        "images_per_second": config.batch_size / timer.seconds_per_step,
        "copies_of_training_images": len(task.splits.copies),
        "in_groups_of_training_images": task.splits.related,
        "scored_on": task.scored_on,
        **evaluator.finalize(),
    }
    if is_chief:
        steps.freeze_batch_norm(model, config, False)  # that was for this run alone
        shown = evaluator.save() | (embeddings.pictures() if embeddings else {})
        reporting.keep_pictures(run_dir, "run", shown)
        summary |= {"seconds": budget.spent, "skipped": task.skipped}
        reporting.write(run_dir, summary)
        directory.finish(run_dir, summary)
        for older in sorted(run_dir.glob("checkpoints/step-*.npz"))[:-1]:
            older.unlink()
    return summary


class _Evaluations(keras.callbacks.Callback):
    """Scores at the end of each of `count` equal parts of the run but the last.

    It first calls `save`, so that a signal need not wait for the score; if that fails, the model is
    not finite and goes unscored.
    """

    checkpoint_key, remembered = "Evaluations", ("_parts_scored",)

    def __init__(
        self,
        evaluator: Evaluator[Any],
        metrics: MetricsLog,
        limit: TimeLimit,
        count: int,
        save: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._evaluator, self._metrics, self._limit = evaluator, metrics, limit
        self._count, self._save, self._parts_scored = count, save, 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        parts_done = self._limit.position * self._count // self._limit.steps
        if self._parts_scored < parts_done < self._count and self._save():
            self.record(self._limit.steps_done, self._evaluator.progress())
            self._parts_scored = parts_done

    on_epoch_begin = on_train_batch_end  # the run may have been stopped while it was scored

    def record(self, step: int, scores: Scores) -> None:
        self._metrics.write("evaluation", step, scores.values)
        text = ", ".join(f"{name} {score_text(name, v)}" for name, v in scores.values.items())
        alarm = "\nThe features have collapsed: all images look alike to the encoder."
        log.info(f"Step {step:,}: {text}{alarm if scores.collapsed else ''}")


def _choose_length(task: Task[Any], budget: Budget, evaluator: Evaluator[Any]) -> _Length:
    config = task.config
    if config.steps or config.epochs:
        count = config.steps or math.ceil(config.epochs * task.steps_per_epoch)
        usual = max(min(config.evaluations, count // _FEWEST_STEPS), 1)
        return _Length(count, config.with_defaults(evaluations=usual).evaluations)
    most, minutes = defaults.length(config, task.steps_per_epoch, task.devices.on_gpu)
    # Where nobody set the minutes, slow reading must not cost training time.
    budget = (budget if config.minutes else Budget()).of_minutes(
        minutes := config.minutes or minutes
    )

    pace = steps.measure_pace(task, minutes)
    per_score = evaluator.seconds_to_watch
    to_export = evaluator.starts_to_finish * pace.seconds_to_start
    to_report = _SECONDS_TO_REPORT + per_score * min(_MOST_PICTURED / len(task.watched), 1)
    budget = budget.reserving(per_score + evaluator.seconds_to_test + to_export + to_report)
    share = _MOST_FOR_SCORING * (4 if config.keep_best else 1)
    affordable = 1 + max(int(share * budget.left / per_score), 0)
    evaluations = min(config.evaluations, affordable)
    count = pace.steps_in(budget.left - per_score * (evaluations - 1))
    count, evaluations = map(
        int, workers.from_each(task.devices.strategy, count, evaluations).min(0)
    )
    if count < _FEWEST_STEPS:
        log.info(f"{minutes:g} minutes leave no time to train here, so the run will take longer.")
        count, budget = _FEWEST_STEPS, Budget()
    count = count if config.minutes else min(count, most)
    return _Length(count, evaluations, pace.seconds_for(count) + per_score * evaluations, budget)


def _embeddings_to_show(model: keras.Model, task: Task[Any]) -> pictures.Embeddings:
    """Follows the scored images; or the training ones, where the scored would make a bare map."""
    encode = Batched(model.encoder, task.config)
    if isinstance(task.config, DistillationConfig):  # whose labels are places in a table
        return pictures.Embeddings(encode, task.splits.train, task.data.class_names)
    if len(task.scored) < min(_FEWEST_SHOWN, len(task.train)):
        return pictures.Embeddings(encode, task.train, task.inputs["data"].class_names)
    return pictures.Embeddings(encode, task.scored, task.data.class_names)


def _write_what_is_missing(task: Task[Any], length: _Length) -> None:
    """Writes all that a run needs to be resumed, wherever it is moved."""
    config, run_dir = task.config, task.request.run_dir
    if task.request.stored is None:
        settings = config.replace(steps=length.steps, evaluations=length.evaluations).as_dict()
        settings = {k: v for k, v in settings.items() if k in names_read_by(config.method) or v}
        requested, names = request.absolute(task.request.given), task.inputs["data"].class_names
        directory.write_config(run_dir, request.absolute(settings), requested, names)
    manifest.write_images(task.inputs, task.train.rows, run_dir)
    record = manifest.encoder_trained_on(config.encoder)
    manifest.write_trained_on(record, run_dir / directory.START_TRAINED_ON)
    manifest.write_trained_on(record | task.trained_on(), run_dir / directory.TRAINED_ON)
    if config.encoder_spec.weights and not (start := run_dir / directory.START_ENCODER).exists():
        models.save(initial_encoder.load(config.encoder), start)


def _announce(task: Task[Any]) -> None:
    config, names = task.config, task.data.class_names
    views = f", views of {config.view_size}" if isinstance(config, PretrainingConfig) else ""
    size = f"{config.image_width} x " * bool(config.image_width) + str(config.image_size)
    parts = f" in {config.accumulate} parts" * (config.accumulate > 1)
    log.info(
        f"Data:      {len(task.train):,} images to train on; scored on {task.scored_on}\n"
        f"Classes:   {f'{len(names):,} ({names_text(names, 4)})' if names else 'none'}\n"
        f"Encoder:   {config.encoder} at {size} pixels{views}\n"
        f"Optimizer: {config.optimizer}, learning rate {config.learning_rate:g}, "
        f"batch {config.batch_size}{parts}\n"
        f"Devices:   {task.devices.description}, {config.precision}\n"
        f"Run:       {task.request.run_dir}"
    )
