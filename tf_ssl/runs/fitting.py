"""Builds the model of a plan on its devices, and calls `fit`."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_ssl.data.batching import Batches
from tf_ssl.methods.accumulation import Accumulate
from tf_ssl.methods.method import Method
from tf_ssl.networks.encoders import batch_norms, momentum_for
from tf_ssl.networks.precision import computing_in
from tf_ssl.runs import assembly, budget
from tf_ssl.runs.plan import Plan
from tf_ssl.runs.settings import OptimizerSettings

_ENDLESS = 1_000_000  # steps


def new_model(plan: Plan) -> Method:
    keras.utils.set_random_seed(plan.values["seed"])
    with plan.devices.strategy.scope():
        return plan.job.model(plan.values)


def prepare(model: Method, plan: Plan, steps: int) -> None:
    """Compiles `model` for a schedule of `steps`."""
    settings, precision = OptimizerSettings.pick(plan.values), plan.values["precision"]
    with plan.devices.strategy.scope():
        optimizer = assembly.optimizer(settings, steps, precision)
        if settings.accumulate > 1:
            optimizer = Accumulate(optimizer, settings.accumulate)
        model.compile(optimizer, jit_compile=plan.devices.uses_xla and model.supports_jit)
    # With Keras's momentum, a short run would be scored with the statistics that it began with.
    for norm in batch_norms(model.encoder):
        norm.momentum = min(norm.momentum, momentum_for(steps))
    model.pace_encoder(settings.encoder_rate, round(settings.head_warmup * steps))
    if plan.values.get("balance", "").endswith("drw"):
        model.balance.reweight_from = round(plan.values["reweight_from"] * steps)


def fit(model: Method, plan: Plan, batches: int, callbacks: Sequence[Any]) -> None:
    values, images = plan.values, plan.job.train
    labels = images.targets if model.needs_labels else None
    size = values["batch_size"] // values["accumulate"]
    data = Batches(images.windows, len(images), labels, size, episode=model.episode)
    with computing_in(values["precision"], model):
        model.fit(data, steps_per_epoch=batches, callbacks=callbacks, verbose=0)


def measure_pace(plan: Plan, minutes: float) -> budget.Pace:
    """Times a spare model, for long enough to plan `minutes` of training."""

    def trial(callbacks: Sequence[Any]) -> None:
        spare = new_model(plan)
        prepare(spare, plan, _ENDLESS)
        fit(spare, plan, _ENDLESS, callbacks)

    return budget.measure(trial, minutes, plan.values["accumulate"])
