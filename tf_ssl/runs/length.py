"""Settles how many steps a run takes."""

import math
import time
from typing import NamedTuple

from tf_ssl.methods import workers
from tf_ssl.runs import defaults, fitting
from tf_ssl.runs.messages import say
from tf_ssl.runs.plan import Plan

_FEWEST_STEPS = 10
_SECONDS_TO_REPORT = 4
_MOST_FOR_SCORING = 0.2  # share of a timed run


class Length(NamedTuple):
    steps: int
    evaluations: int
    seconds: float | None = None  # still to go, if it took a trial to choose the steps
    deadline: float = math.inf  # for the last step


def choose_length(plan: Plan, began: float, scoring_seconds: float, final_share: float) -> Length:
    """`scoring_seconds` is how long the judge took to start."""
    values = plan.values
    if "steps" in values:
        return Length(values["steps"], values["evaluations"])
    if values["epochs"]:
        return Length(math.ceil(values["epochs"] * plan.steps_per_epoch), values["evaluations"])
    most, minutes = defaults.length(values, plan.steps_per_epoch, plan.devices.on_gpu)
    if values["minutes"]:
        minutes = values["minutes"]
    else:  # nobody set a deadline, so slow reading must not cost training time
        began = time.monotonic()

    pace = fitting.measure_pace(plan, minutes)
    per_score, final_score = (1 - final_share) * scoring_seconds, final_share * scoring_seconds
    # Exporting takes about half as long as starting.
    deadline = began + 60 * minutes - final_score - pace.seconds_to_start / 2 - _SECONDS_TO_REPORT
    seconds = deadline - time.monotonic()
    evaluations = min(
        values["evaluations"], 1 + max(int(_MOST_FOR_SCORING * seconds / per_score), 0)
    )
    steps = pace.steps_in(seconds - per_score * (evaluations - 1))
    offers = workers.from_each(plan.devices.strategy, steps, evaluations)
    steps, evaluations = map(int, offers.min(axis=0))
    if steps < _FEWEST_STEPS:
        say(f"{minutes:g} minutes leave no time to train here, so the run will take longer.")
        steps, deadline = _FEWEST_STEPS, math.inf
    steps = steps if values["minutes"] else min(steps, most)
    return Length(steps, evaluations, pace.seconds_for(steps) + per_score * evaluations, deadline)
