"""Scores the candidates of a comparison, and says how sure its outcome is."""

from typing import Any, NamedTuple

import numpy as np

from tf_ssl.core.messages import log
from tf_ssl.evaluation import metrics
from tf_ssl.workflows.candidates import Candidate
from tf_ssl.workflows.labels import LabeledSplits

SCRATCH, STOCK, RUN = "training from scratch", "the stock network", "this run"


class Score(NamedTuple):
    """One candidate at one number of labels."""

    family: str
    way: str
    labels: int
    validation: float
    score: float
    interval: list[float]
    samples: np.ndarray  # of the score, by bootstrap
    hits: np.ndarray  # for each scored image
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.family, self.way)))

    def as_json(self) -> dict[str, Any]:
        names = ("name", "labels", "validation", "score", "interval")
        return {name: getattr(self, name) for name in names} | {"settings": self.settings}


class Comparison(NamedTuple):
    labels: LabeledSplits  # at the most labels
    winner: Candidate
    logits: np.ndarray  # the winner's, on `labels.test`
    result: dict[str, Any]


def verdict(winner: Score, rivals: list[Score]) -> dict[str, Any]:
    """Sets the winner of validation against the best of another family, on the scored images."""
    rival = max((e for e in rivals if e.family != winner.family), key=lambda entry: entry.score)
    lead = winner.score - rival.score
    interval = metrics.lead_interval(lead, winner.samples - rival.samples, len(winner.hits))
    low, high = (round(100 * end, 1) + 0.0 for end in interval)  # the words follow what is shown
    gap = f"{100 * lead:+.1f} points, 95% interval {low:+.1f} to {high:+.1f}"
    kept, other = (f"{each.name} ({each.score:.1%})" for each in (winner, rival))
    if low > 0:
        outcome, text = "clear", f"The winner is {kept}, ahead of {other}: {gap}."
    elif high < 0:
        outcome, text = "upset", f"Validation chose {kept}, yet {other} tests better: {gap}."
    else:
        outcome = "within noise"
        text = f"The difference between {kept} and {other} is within noise: {gap}."
    if winner.family != RUN and outcome == "clear":
        text += " Training on the unlabelled images did not pay off here."
    return {"winner": winner.name, "outcome": outcome, "verdict": f"{text} Kept: {winner.name}."}


class Selection:
    """Scores candidates, and holds on to the best on validation images at the most labels."""

    def __init__(self, final: LabeledSplits) -> None:
        self._final, self._entries = final, list[Score]()
        self._best: tuple[Score, Candidate, np.ndarray] | None = None

    def add(self, family: str, way: str, labels: LabeledSplits, candidate: Candidate) -> None:
        is_apart = labels.test is not labels.validation
        logits = np.nan_to_num(
            candidate.logits(labels.test) if is_apart else candidate.validation_logits
        )
        targets = labels.targets(labels.test)
        samples = metrics.resampled(labels.metric, logits, targets)
        entry = Score(
            family,
            way,
            labels=len(labels.train),
            validation=labels.score(candidate.validation_logits, labels.validation),
            score=labels.score(logits, labels.test),
            interval=metrics.score_interval(labels.metric, logits, targets, samples),
            samples=samples,
            hits=metrics.hits(logits, targets),
            settings=candidate.reported,
        )
        log.info(
            f"{entry.labels:,} labels, {entry.name}: {entry.validation:.1%} on validation images"
        )
        self._entries.append(entry)
        if labels is self._final and (
            not self._best or entry.validation > self._best[0].validation
        ):
            self._best = entry, candidate, logits

    def finalize(self, remarks: dict[str, Any]) -> Comparison:
        assert self._best
        winner, candidate, logits = self._best
        rivals = [entry for entry in self._entries if entry.labels == winner.labels]
        listed = [entry.as_json() for entry in self._entries]
        result = verdict(winner, rivals) | {"candidates": listed} | remarks
        return Comparison(self._final, candidate, logits, result)
