"""Sets a run against training from scratch and a stock network, on the same labels and split."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_ssl.networks import catalog
from tf_ssl.networks.pretrained import Unavailable
from tf_ssl.protocols import finetuning, fitted, frozen
from tf_ssl.protocols.backbone import Backbone
from tf_ssl.protocols.contest import RUN, SCRATCH, STOCK, Comparison, Contest
from tf_ssl.protocols.settings import CompareSettings, LabelSettings
from tf_ssl.protocols.task import Task
from tf_ssl.runs import defaults, devices, directory, request, starts
from tf_ssl.runs.finished import Run
from tf_ssl.runs.messages import say

PROBED, TUNED, WITH_SLA = "probed", "fine-tuned", "fine-tuned with SLA"
_FEWEST_SECONDS = 3.0  # of training, for a candidate to be worth its start-up
_SECONDS_TO_FINISH = 8.0  # for saving the winner and the report


def compare(
    run: Run,
    task: Task,
    side: int,
    values: Mapping[str, Any],
    hardware: devices.Devices,
    began: float,
) -> Comparison:
    """`side` is that of a typical image, and `began` a `time.monotonic()`."""
    settings = CompareSettings.pick(values)
    tasks = _by_label_count(_limited(task, settings.most_scored), LabelSettings.pick(values))
    backbones, notes = _backbones(run, values, side, hardware.on_gpu)
    contest = Contest(tasks[0])

    heads, probing_began = {}, time.monotonic()
    for each in tasks:
        for family in (family for family in (STOCK, RUN) if family in backbones):
            head, penalty = frozen.logistic_head(backbones[family], each)
            heads[family, len(each.train)] = head
            probe = fitted.on_frozen(backbones[family], head, each, {"penalty": penalty})
            contest.enter(family, PROBED, each, probe)

    ways = [way for way in [(SCRATCH, ""), (RUN, TUNED), (STOCK, TUNED)] if way[0] in backbones]
    if not task.is_multi_label:
        ways.append((RUN if RUN in backbones else STOCK, WITH_SLA))
    clock = _Clock(
        deadline=began + 60 * settings.minutes - _SECONDS_TO_FINISH,
        first_overhead=min((time.monotonic() - probing_began) / 2, 20) + 3,
    )
    cut_short = []
    for number, each in enumerate(tasks):
        rounds = clock.rounds_that_fit(len(ways), len(tasks) - number)
        if number and not rounds:
            notes.append(f"There was no time to train anything on {len(each.train):,} labels.")
            continue
        # The winner is chosen at the most labels, so there a candidate's turn counts double.
        seconds = clock.seconds_each(len(ways), max(rounds, 1), weight=1 if number else 2)
        for family, way in ways:
            backbone, turn_began = backbones[family], time.monotonic()
            recipe = finetuning.usual_recipe(backbone, each, sla=way == WITH_SLA)
            start = heads.get((family, len(each.train)))
            trained = finetuning.train(backbone, each, recipe, hardware, start, seconds=seconds)
            contest.enter(family, way, each, trained)
            clock.overheads.append(time.monotonic() - turn_began - trained.chosen["seconds"])
            if not number and (steps := trained.chosen["steps"]) < recipe.steps / 2:
                cut_short.append(
                    f"{family}{', ' + way if way else ''} ({steps:,} of {recipe.steps:,})"
                )
    if cut_short:
        notes.append(f"More --minutes would give more steps to: {'; '.join(cut_short)}.")
    about = {family: backbone.description for family, backbone in backbones.items()}
    return contest.conclude({"encoders": about, "notes": notes})


class _Clock:
    """Shares the time left among rounds of candidates, allowing for starting and scoring each."""

    def __init__(self, deadline: float, first_overhead: float) -> None:
        self._deadline, self._first_overhead = deadline, first_overhead
        self.overheads: list[float] = []

    def rounds_that_fit(self, candidates: int, wanted: int) -> int:
        per_round = candidates * (self._overhead() + _FEWEST_SECONDS)
        return max(min(wanted, int((self._deadline - time.monotonic()) / per_round)), 0)

    def seconds_each(self, candidates: int, rounds: int, weight: int) -> float:
        spare = self._deadline - time.monotonic() - rounds * candidates * self._overhead()
        return max(spare / candidates * weight / (weight + rounds - 1), _FEWEST_SECONDS)

    def _overhead(self) -> float:
        return float(np.mean(self.overheads or [self._first_overhead]))


def _limited(task: Task, most_scored: int) -> Task:
    if task.test is task.validation:
        both = task.test.sample(most_scored, task.seed)
        return task._replace(validation=both, test=both)
    validation = task.validation.sample(most_scored // 2, task.seed)
    return task._replace(validation=validation, test=task.test.sample(most_scored, task.seed))


def _by_label_count(task: Task, settings: LabelSettings) -> list[Task]:
    """Returns the task at each number of labels, the most first."""
    task = task.with_labels(None, settings.label_fraction)
    usual = [
        None,
        *[count for count in (100, 10, 3, 1) if 2 * count <= task.typical_class_size][:2],
    ]
    tasks = {len(t.train): t for t in map(task.with_labels, settings.per_class or usual)}
    return [tasks[size] for size in sorted(tasks, reverse=True)]


def _backbones(
    run: Run, values: Mapping[str, Any], side: int, on_gpu: bool
) -> tuple[dict[str, Backbone], list[str]]:
    config, settings = run.config, CompareSettings.pick(values)
    is_continued = catalog.has_weights(config["encoder"])
    backbones, notes = {RUN: Backbone.of(run)}, []

    def other(encoder: str, size: int | None) -> Backbone:
        size = starts.inspect(encoder).size or size or defaults.image_size(encoder, side, on_gpu)
        sizes = {"image_size": size, "decoded_side": defaults.stored_side(size, side)}
        if size == config["image_size"]:
            sizes["decoded_side"] = config["decoded_side"]
        return Backbone(config | sizes | {"encoder": encoder})

    # A large network learns little from a few labels, so that would be no fair start.
    small = defaults.network({}, side, count=0, on_gpu=on_gpu)["encoder"]
    own = config["encoder"], config["image_size"]
    backbones[SCRATCH] = other(small, None) if is_continued else other(*own)
    stock, size = settings.stock, settings.stock_size
    if "stock" not in values and catalog.is_published(config["encoder"]):
        if run.summary["weights_of_step"] == 0 and size in (None, config["image_size"]):
            backbones[STOCK] = backbones.pop(RUN)
            return backbones, [
                "Pretraining did not improve on the stock network, so the run holds just that."
            ]
        stock, size = str(run.path / directory.START_ENCODER), size or config["image_size"]
    if stock != "none":
        try:
            backbone = other(request.with_encoder_file({"encoder": stock})["encoder"], size)
            say(f"The stock network is {backbone.description}.")  # which fetches it
            backbones[STOCK] = backbone
        except Unavailable as error:
            notes.append(f"The stock network is left out. {error}")
    return backbones, notes
