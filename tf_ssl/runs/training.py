"""Carries out a plan: fixes its length, trains, judges and exports."""

import time
from collections.abc import Sequence
from typing import Any

import keras

from tf_ssl.data import batching
from tf_ssl.evaluation.verdict import Scores
from tf_ssl.methods.method import Method
from tf_ssl.runs import assembly, budget, devices, directory
from tf_ssl.runs.checkpoints import Checkpoints
from tf_ssl.runs.length import choose_length
from tf_ssl.runs.log import MetricsLog, duration_text, say, score_text
from tf_ssl.runs.plan import Plan
from tf_ssl.runs.progress import Progress
from tf_ssl.runs.settings import OptimizerSettings

_TRIAL_STEPS = 1_000_000  # never reached: the trial is stopped by the clock


def train(plan: Plan, began: float) -> dict[str, Any]:
    """Writes the run directory and returns its summary. `began` is a `time.monotonic()`."""
    _announce(plan)
    model = _new_model(plan)
    if model.encoder.weights and not model.encoder.trainable_weights:
        say("The encoder was saved with trainable=False, so only the heads will learn.")
    judging_began = time.monotonic()
    judge = plan.job.judge(model, plan.values)
    length = choose_length(
        plan,
        began,
        scoring_seconds=time.monotonic() - judging_began,
        trial=lambda callbacks: _fit(_new_model(plan), plan, _TRIAL_STEPS, callbacks),
    )
    steps = length.steps
    estimate = f", about {duration_text(length.seconds)} to go" if length.seconds else ""
    say(f"Length:    {steps:,} steps, {steps / plan.steps_per_epoch:,.1f} epochs{estimate}")

    settings = {**plan.values, "steps": steps, "evaluations": length.evaluations}
    directory.start(plan.run_dir, settings, plan.data.class_names)
    log, timer = MetricsLog(plan.run_dir), budget.StepTimer()
    timetable = budget.Timetable(steps, length.deadline)
    progress = Progress(log, timer, timetable, plan.values["batch_size"], bool(length.seconds))
    checkpoints = Checkpoints(plan.run_dir / "checkpoints", plan.values["checkpoint_seconds"])
    count, parts_scored = length.evaluations, 0

    def score_in_passing(batch: int, logs: Any) -> None:
        nonlocal parts_scored
        parts_done = timetable.position * count // steps
        if parts_scored < parts_done < count and not progress.bad_steps and checkpoints.save():
            _record(log, batch + 1, judge.progress())
            parts_scored = parts_done

    _record(log, 0, judge.before)
    scorer = keras.callbacks.LambdaCallback(on_train_batch_end=score_in_passing)
    _fit(model, plan, steps, [timer, timetable, progress, checkpoints, scorer])
    if timetable.skipped:
        say(
            f"The machine slowed down, so {timetable.skipped:,} steps were left out to end on time."
        )
    diverged = progress.bad_steps > 0 or not checkpoints.save()
    if diverged:
        checkpoints.restore()
    first_bad_step = progress.steps_done - max(progress.bad_steps - 1, 0)
    steps_kept = int(model.step.numpy())
    _record(log, steps_kept, judge.progress())

    summary = {
        "images": len(plan.data.splits["train"]),
        "images_trained_on": len(plan.job.train),
        "steps": steps_kept,
        "resumed_from_step": 0,
        "diverged_at_step": first_bad_step if diverged else None,
        "images_per_second": plan.values["batch_size"] / timer.seconds_per_step,
        "copies_of_training_images": plan.job.copies,
        "scored_on": plan.job.scored_on,
        **judge.conclude(),
    }
    judge.export(plan.run_dir)
    summary |= {"seconds": time.monotonic() - began, "skipped": plan.skipped}
    directory.write_json(plan.run_dir / "summary.json", summary)
    return summary


def _new_model(plan: Plan) -> Method:
    keras.utils.set_random_seed(plan.values["seed"])
    with plan.devices.strategy.scope():
        return plan.job.model(plan.values)


def _fit(model: Method, plan: Plan, steps: int, callbacks: Sequence[Any]) -> None:
    values, images = plan.values, plan.job.train
    with plan.devices.strategy.scope():
        optimizer = assembly.optimizer(OptimizerSettings.pick(values), steps, values["precision"])
        model.compile(optimizer, jit_compile=plan.devices.uses_xla)
    labels = images.labels if model.needs_labels else None
    batches = batching.endless_batches(
        images.windows, len(images), labels, values["batch_size"], seed=values["seed"]
    )
    with devices.computing_in(values["precision"], model):
        model.fit(batches, steps_per_epoch=steps, callbacks=callbacks, verbose=0)


def _announce(plan: Plan) -> None:
    values, names = plan.values, plan.data.class_names
    listed = ", ".join(map(repr, names[:4])) + (", ..." if len(names) > 4 else "")
    views = f", views of {values['view_size']}" if "view_size" in values else ""
    say(
        f"Data:      {len(plan.job.train):,} images to train on; scored on {plan.job.scored_on}\n"
        f"Classes:   {f'{len(names):,} ({listed})' if names else 'none'}\n"
        f"Encoder:   {values['encoder']} at {values['image_size']} pixels{views}\n"
        f"Optimizer: {values['optimizer']}, learning rate {values['learning_rate']:g}, "
        f"batch {values['batch_size']}\n"
        f"Devices:   {plan.devices.description}, {values['precision']}\n"
        f"Run:       {plan.run_dir}"
    )


def _record(log: MetricsLog, step: int, scores: Scores) -> None:
    log.write("evaluation", step, scores.values)
    text = ", ".join(f"{name} {score_text(name, value)}" for name, value in scores.values.items())
    alarm = "\nThe features have collapsed: all images look alike to the encoder."
    say(f"Step {step:,}: {text}{alarm if scores.collapsed else ''}")
