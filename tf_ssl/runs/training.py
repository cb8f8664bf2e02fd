"""Carries out a plan, from its start or its last checkpoint: trains, judges and exports."""

import time
from typing import Any

from tf_ssl.data.listing import names_text
from tf_ssl.evaluation.features import Frozen
from tf_ssl.methods import workers
from tf_ssl.methods.checkpointing import Checkpointing
from tf_ssl.methods.method import Method
from tf_ssl.methods.table import ENTRIES, TASKS
from tf_ssl.networks import catalog
from tf_ssl.report import pictures
from tf_ssl.runs import (
    budget,
    directory,
    export,
    failures,
    fitting,
    inputs,
    reporting,
    request,
    starts,
    taught,
)
from tf_ssl.runs.evaluations import Evaluations
from tf_ssl.runs.length import Length, choose_length
from tf_ssl.runs.log import MetricsLog
from tf_ssl.runs.messages import duration_text, say
from tf_ssl.runs.plan import Plan
from tf_ssl.runs.progress import Progress
from tf_ssl.runs.taught import taught_to

_FEWEST_SHOWN = 150
_FOR_LESS_MEMORY = (
    "In a new --run_dir, lower --batch_size, or give the same one with a higher --accumulate."
)


def train(plan: Plan, began: float) -> dict[str, Any]:
    """Writes the run directory and returns its summary. `began` is a `time.monotonic()`."""
    _announce(plan)
    with failures.explained(plan, _FOR_LESS_MEMORY):
        summary = _train(plan, began)
        workers.from_each(plan.devices.strategy, 0)  # the others wait for the chief's export
    return summary


def _train(plan: Plan, began: float) -> dict[str, Any]:
    values, is_chief = plan.values, workers.is_chief(plan.devices.strategy)
    model = fitting.new_model(plan)
    if model.encoder.weights and not (model.encoder.trainable_weights or values.get("freeze")):
        say("The encoder was saved with trainable=False, so only the heads will learn.")
    judging_began = time.monotonic()
    judge = plan.job.judge(model, values)
    embeddings = None if values["method"] in TASKS else _embeddings_to_show(model, plan)

    length = choose_length(plan, began, time.monotonic() - judging_began, judge.final_share)
    estimate = f", about {duration_text(length.seconds)} to go" if length.seconds else ""
    epochs = length.steps / plan.steps_per_epoch
    say(f"Length:    {length.steps:,} steps, {epochs:,.1f} epochs{estimate}")
    if is_chief:
        _write_what_is_missing(plan, length)
    fitting.prepare(model, plan, length.steps)

    log, timer = MetricsLog(plan.run_dir, writes=is_chief), budget.StepTimer(values["accumulate"])
    timetable = budget.Timetable(length.steps, length.deadline, values["accumulate"])
    progress = Progress(log, timer, timetable, values["batch_size"], bool(length.seconds))
    checkpoints = Checkpointing(plan.run_dir / "checkpoints", values["checkpoint_seconds"])
    evaluations = Evaluations(
        judge, log, timetable, length.evaluations, lambda: progress.is_well and checkpoints.save()
    )
    callbacks = model.required_callbacks([timer, timetable, progress, checkpoints, evaluations])

    is_resumed = checkpoints.open(model, [*callbacks, log, judge.best])
    resumed_from_step = timetable.steps_done
    log.start()
    if is_resumed:
        say(f"Resuming from step {resumed_from_step:,}.")
    else:
        evaluations.record(0, judge.before)
    with checkpoints.watching():
        if timetable.batches_left:
            fitting.fit(model, plan, timetable.batches_left, callbacks)
        diverged = not (progress.is_well and checkpoints.save())
    if timetable.skipped:
        say(
            f"The machine slowed down, so {timetable.skipped:,} steps were left out to end on time."
        )
    if diverged:
        checkpoints.roll_back()
    steps_kept = model.steps_done
    evaluations.record(steps_kept, judge.progress())

    summary = {
        "images": len(plan.inputs.data.splits["train"]),
        "images_trained_on": len(plan.job.train),
        "steps": steps_kept,
        "resumed_from_step": resumed_from_step,
        "diverged_at_step": progress.first_bad_step if diverged else None,
        "images_per_second": values["batch_size"] / timer.seconds_per_step,
        "copies_of_training_images": len(plan.job.parts.copies),
        "in_groups_of_training_images": plan.job.parts.related,
        "scored_on": plan.job.scored_on,
        **judge.conclude(),
    }
    if is_chief:
        judge.export(plan.run_dir)
        shown = judge.pictures() | (embeddings.pictures() if embeddings else {})
        reporting.keep_pictures(plan.run_dir, "run", shown)
        summary |= {"seconds": time.monotonic() - began, "skipped": plan.skipped}
        reporting.write(plan.run_dir, summary)
        directory.finish(plan.run_dir, summary)
    return summary


def _embeddings_to_show(model: Method, plan: Plan) -> pictures.Embeddings:
    """Follows the scored images; or the training ones, where the scored would make a bare map."""
    frozen = Frozen(model.encoder, plan.values["image_size"], plan.values["centre_crop"])
    if len(plan.job.scored) < min(_FEWEST_SHOWN, len(plan.job.train)):
        return pictures.Embeddings(frozen, plan.job.train, plan.inputs.data.class_names)
    return pictures.Embeddings(frozen, plan.job.scored, plan.inputs.class_names)


def _write_what_is_missing(plan: Plan, length: Length) -> None:
    """Writes all that a run needs to be taken up again, wherever it is moved."""
    if plan.request.config is None:
        settings = {**plan.values, "steps": length.steps, "evaluations": length.evaluations}
        requested, names = request.absolute(plan.request.given), plan.inputs.data.class_names
        directory.write_config(plan.run_dir, request.absolute(settings), requested, names)
    inputs.record(plan.inputs, plan.job.train.rows, plan.request)
    record = taught_to(plan.values["encoder"])
    taught.write(record, plan.run_dir / directory.START_TRAINED_ON)
    if ENTRIES[plan.values["method"]].needs_labels:
        record |= plan.job.parts.record(plan.job.train)
    taught.write(record, plan.run_dir / directory.TRAINED_ON)
    start = plan.run_dir / directory.START_ENCODER
    if catalog.has_weights(plan.values["encoder"]) and not start.exists():
        export.save_whole(starts.load_encoder(plan.values["encoder"]), start)


def _announce(plan: Plan) -> None:
    values, names = plan.values, plan.inputs.class_names
    views = f", views of {values['view_size']}" if "view_size" in values else ""
    parts = f" in {values['accumulate']} parts" if values["accumulate"] > 1 else ""
    say(
        f"Data:      {len(plan.job.train):,} images to train on; scored on {plan.job.scored_on}\n"
        f"Classes:   {f'{len(names):,} ({names_text(names, 4)})' if names else 'none'}\n"
        f"Encoder:   {values['encoder']} at {values['image_size']} pixels{views}\n"
        f"Optimizer: {values['optimizer']}, learning rate {values['learning_rate']:g}, "
        f"batch {values['batch_size']}{parts}\n"
        f"Devices:   {plan.devices.description}, {values['precision']}\n"
        f"Run:       {plan.run_dir}"
    )
