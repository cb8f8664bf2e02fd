"""Reads the data, looks at the hardware, and settles every setting but the length."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.data.listing import digest
from tf_ssl.errors import UsageError
from tf_ssl.methods import workers
from tf_ssl.methods.table import ENTRIES, Entry
from tf_ssl.networks import catalog
from tf_ssl.runs import defaults, devices, inputs, starts
from tf_ssl.runs.classification import Classification
from tf_ssl.runs.dense.job import Dense
from tf_ssl.runs.few_shot import FewShot
from tf_ssl.runs.job import Job
from tf_ssl.runs.messages import report_left_out, report_skipped, report_unknown, say
from tf_ssl.runs.pretraining import Pretraining
from tf_ssl.runs.request import CIRCUMSTANCES, SOURCES, Request
from tf_ssl.runs.settings import RunSettings, declared_defaults, names_read_by

_MAY_DIFFER = (*CIRCUMSTANCES, *SOURCES, "encoder", "group_by")  # from worker to worker


class Plan(NamedTuple):
    request: Request
    values: Mapping[str, Any]  # every setting; `steps` only if it is fixed already
    devices: devices.Devices
    inputs: inputs.Inputs
    job: Job

    @property
    def run_dir(self) -> Path:
        return self.request.run_dir

    @property
    def steps_per_epoch(self) -> int:
        return max(len(self.job.train) // self.values["batch_size"], 1)

    @property
    def skipped(self) -> list[dict[str, str]]:
        files = [each for decoded in self.inputs if decoded for each in decoded.skipped]
        return list({each["path"]: each for each in files}.values())


def make(request: Request, listed: inputs.Listed, hardware: devices.Devices) -> Plan:
    given = request.values
    method = given.get("method", RunSettings.method)
    entry, declared = ENTRIES[method], declared_defaults(method)
    settled, is_trained = _network(given, entry, listed, hardware.on_gpu)
    settled["keep_best"] = given.get("keep_best", is_trained and not entry.needs_labels)
    settled["run_dir"] = str(request.run_dir)
    settled["split_seed"] = given.get("split_seed", given.get("seed", declared["seed"]))
    values = declared | given | settled
    if values["precision"] == "auto":
        settled["precision"] = hardware.fastest_precision

    read = inputs.read(listed, settled["decoded_side"], request)
    job = _job(entry, read, values)
    if job.parts.only_copies and request.config is None:  # format 1 allowed such runs
        raise UsageError(
            "Every held-out image is a copy of a training image, so no score could be trusted. "
            "Remove the copies from one side."
        )
    inputs.check_trained_on(job.train.rows, request)
    settled |= vars((read.labeled or read.data).ranges) | job.settled

    machine = hardware.on_gpu, hardware.replicas
    if entry.has_episodes:
        settled["batch_size"] = defaults.episodes_batch_size(values, *machine)
    elif entry.is_dense:
        settled["batch_size"] = defaults.dense_batch_size(given, len(job.train), *machine)
    else:
        size = settled["image_size"]
        settled["batch_size"] = defaults.batch_size(given, size, len(job.train), *machine)
    if settled["batch_size"] < given.get("batch_size", 0):
        say(f"With {len(job.train)} images to train on, the batch is {settled['batch_size']}.")
    chosen = job.defaults(
        {"data": values["data"], "method": method, **given, **settled},
        hardware.on_gpu,
        is_trained,
    )
    chosen = {name: value for name, value in chosen.items() if name in names_read_by(method)}
    plan = Plan(request, declared | chosen | given | settled, hardware, read, job)
    _check_workers_agree(plan)
    report_skipped(plan.skipped)
    report_unknown((read.labeled or read.data).unknown_classes)
    report_left_out(len(job.parts.copies), job.parts.related)
    for note in job.parts.notes:
        say(note)
    return plan


def _network(
    given: Mapping[str, Any], entry: Entry, listed: inputs.Listed, on_gpu: bool
) -> tuple[dict[str, Any], bool]:
    """Returns the encoder with the sizes of its images, and whether it is trained."""
    if entry.is_dense:  # a backbone takes any size, and one recipe serves every start
        return defaults.dense_network(given, listed.side, on_gpu), False
    settled = defaults.network(given, listed.side, listed.data.splits["train"].size, on_gpu)
    sizes = ("image_size",) if entry.needs_labels else ("image_size", "view_size")
    start = starts.inspect(settled["encoder"])
    fixed_size = settled["image_size"] if settled["encoder"] in catalog.FLATTENING else start.size
    settled |= _sizes_fixed_by(settled["encoder"], fixed_size, given, sizes)
    side = given.get("decoded_side") or defaults.stored_side(settled["image_size"], listed.side)
    return settled | {"decoded_side": side}, start.is_trained


def _job(entry: Entry, read: inputs.Inputs, values: Mapping[str, Any]) -> Job:
    if entry.is_dense:
        return Dense(read.data, values)
    if entry.has_episodes:
        return FewShot(read.data, values)
    return Classification(read.data, values) if entry.needs_labels else Pretraining(*read, values)


def _check_workers_agree(plan: Plan) -> None:
    lasting = {name: value for name, value in plan.values.items() if name not in _MAY_DIFFER}
    parts = {
        "training images": plan.job.train.identity,
        "settings": ascii(sorted(lasting.items())).encode(),
    }
    for name, content in parts.items():
        if len(set(workers.from_each(plan.devices.strategy, digest(content) >> 11).flat)) > 1:
            raise UsageError(
                f"The workers have different {name}. Give all of them the same flags and data, "
                "and a --run_dir that they share."
            )


def _sizes_fixed_by(
    encoder: str, size: int | None, given: Mapping[str, Any], sizes: tuple[str, ...]
) -> dict[str, int]:
    for name in sizes:
        if size and given.get(name, size) != size:
            raise UsageError(f"{encoder} takes images of {size} pixels only. Leave out --{name}.")
    return dict.fromkeys(sizes, size) if size else {}
