"""Reads the data, looks at the hardware, and settles every setting but the length."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.data import sources
from tf_ssl.errors import UsageError
from tf_ssl.methods.table import METHODS
from tf_ssl.runs import assembly, defaults, devices, directory
from tf_ssl.runs.classification import Classification
from tf_ssl.runs.job import Job
from tf_ssl.runs.log import report_copies, report_skipped, report_unknown, say
from tf_ssl.runs.pretraining import Pretraining
from tf_ssl.runs.request import Request
from tf_ssl.runs.settings import groups_of


class Plan(NamedTuple):
    values: Mapping[str, Any]  # every setting; `steps` only if the user gave it
    devices: devices.Devices
    data: sources.Decoded
    job: Job

    @property
    def run_dir(self) -> Path:
        return Path(self.values["run_dir"])

    @property
    def steps_per_epoch(self) -> int:
        return len(self.job.train) // self.values["batch_size"]

    @property
    def skipped(self) -> list[dict[str, str]]:
        return self.data.skipped + self.job.skipped


def make(request: Request, hardware: devices.Devices) -> Plan:
    given = request.values
    declared = {
        field.name: field.default
        for group in groups_of(request.method)
        for field in dataclasses.fields(group)
        if field.default is not dataclasses.MISSING
    }
    for note in request.source.notes:
        say(note)

    count = request.source.splits["train"].size
    settled = defaults.network(given, request.side, count, hardware.on_gpu)
    needs_labels = METHODS[request.method].needs_labels
    sizes = ("image_size",) if needs_labels else ("image_size", "view_size")
    settled |= _sizes_fixed_by(settled["encoder"], given, sizes)
    settled["run_dir"] = str(request.run_dir)
    settled["split_seed"] = given.get("split_seed", given.get("seed", declared["seed"]))
    values = declared | dict(given) | settled
    if values["precision"] == "auto":
        settled["precision"] = hardware.fastest_precision

    side = settled["decoded_side"] = defaults.stored_side(settled["image_size"], request.side)
    scratch = directory.nearest_existing(request.run_dir)
    data = sources.decode(request.source, side, scratch)
    labeled = request.labeled and sources.decode(request.labeled, side, scratch)
    job: Job = Classification(data, values) if needs_labels else Pretraining(data, labeled, values)
    settled |= job.settled

    settled["batch_size"] = defaults.batch_size(
        given, settled["image_size"], len(job.train), hardware.on_gpu, hardware.replicas
    )
    if settled["batch_size"] < given.get("batch_size", 0):
        say(f"With {len(job.train)} images to train on, the batch is {settled['batch_size']}.")
    chosen = job.defaults({"data": values["data"], **given, **settled}, hardware.on_gpu)
    plan = Plan(declared | chosen | dict(given) | settled, hardware, data, job)
    report_skipped(plan.skipped)
    report_unknown((labeled or data).unknown_classes)
    report_copies(job.copies)
    return plan


def _sizes_fixed_by(
    encoder: str, given: Mapping[str, Any], sizes: tuple[str, ...]
) -> dict[str, int]:
    size = assembly.fixed_size(encoder)
    for name in sizes:
        if size and given.get(name, size) != size:
            raise UsageError(f"{encoder} takes images of {size} pixels only. Leave out --{name}.")
    return dict.fromkeys(sizes, size) if size else {}
