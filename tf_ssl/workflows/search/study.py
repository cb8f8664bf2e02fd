"""Chooses which policy to try next, and keeps the trials on the disk, with Optuna."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState
from scipy import stats

from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.core.settings import as_flags
from tf_ssl.data.listing import digest
from tf_ssl.runs.config import RUNTIME, SOURCES
from tf_ssl.tasks.pretraining import Pretraining
from tf_ssl.tasks.steps import measure_pace
from tf_ssl.workflows.search import policies
from tf_ssl.workflows.search.policies import Policy
from tf_ssl.workflows.search.trials import FEWEST_LABELS, Scores, Trials
from tf_ssl.workflows.tune import TuneSettings

_WHOLE_TRIALS = 15  # that would fill the time; with pruning, about 20 are begun
_FEWEST_STEPS, _MOST_STEPS = 50, 5000
_FEWEST_RANKED = 5
# The best of many short runs is partly luck, and may be worse than the default in a long one.
_CLEAR_LEAD = 0.025  # as a share of the default's score


class Finding(NamedTuple):
    policy: Policy
    score: str
    best: float
    default: float
    trials: int
    steps: int
    is_clear: bool  # the best's lead; if not, `policy` is the default
    agreement: float | None  # Spearman's, of `rank` with `labels`


def search(task: Pretraining, settings: TuneSettings, journal: Path, budget: Budget) -> Finding:
    """Settings of the views that the user gave stay as they are in every trial."""
    trials = Trials(task)
    score = settings.score or ("labels" if trials.has_labels else "rank")
    if score == "labels" and not trials.has_labels:
        raise UsageError(
            f"`score=labels` needs about {FEWEST_LABELS} labelled training images, "
            "beside those that are held out."
        )
    if task.data.class_names and not trials.has_labels:
        log.info(
            f"Beside the held-out ones, under {FEWEST_LABELS} labels are left: too few to rank by."
        )
    study = _open(journal, task, [score, settings.steps])
    if not _finished(study):
        study.set_user_attr("steps", settings.steps or _steps(task, settings.minutes))
    steps = study.user_attrs["steps"]
    log.info(f"Trials of {steps:,} steps on {len(task.train):,} images, scored by {score}.")

    default = policies.searched(task.config)
    space = {name: policies.SPACE[name] for name in default if name not in task.request.given}
    starts = [policies.nearest_parameters(default), *policies.STARTS]
    while _has_time(done := _finished(study), settings.minutes):
        # Seeded anew each time, so that a search that was stopped goes on as it would have.
        study.sampler = optuna.samplers.TPESampler(
            constant_liar=False,
            multivariate=True,
            n_startup_trials=len(policies.STARTS),
            seed=(task.config.seed + len(done)) % 2**31,
        )
        if len(done) < len(starts) and not study.get_trials(states=[TrialState.WAITING]):
            study.enqueue_trial({name: starts[len(done)][name] for name in space})
        trial = study.ask(space)
        policy = default | (policies.from_parameters(trial.params) if done else {})

        def goes_on(scores: Scores, trial: optuna.Trial = trial) -> bool:
            trial.set_user_attr("at_half_time", scores)
            trial.report(scores[score], step=1)
            return not trial.should_prune()

        scores = trials.run(policy, steps, goes_on)
        trial.set_user_attr("seconds", budget.spent)
        budget = Budget()
        study.tell(trial, *([scores[score]] if scores else [None, TrialState.PRUNED]))
        result = f"{scores[score]:.4g}" if scores else "stopped"
        log.info(f"{len(done) + 1:3} {result:8} {' '.join(as_flags(policy))}")

    best, usual = study.best_value, done[0].values[0]
    is_clear = best > usual * (1 + _CLEAR_LEAD)
    policy = default | (policies.from_parameters(study.best_params) if is_clear else {})
    return Finding(policy, score, best, usual, len(done), steps, is_clear, _agreement(done))


def _open(journal: Path, task: Pretraining, choices: list[Any]) -> optuna.Study:
    backend = JournalFileBackend(str(journal), JournalFileOpenLock(str(journal)))
    study = optuna.create_study(
        storage=optuna.storages.JournalStorage(backend),
        study_name="views",
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
        load_if_exists=True,
    )
    given = {k: v for k, v in task.request.given.items() if k not in (*RUNTIME, *SOURCES)}
    images = digest(task.train.identity + task.splits.train.identity)
    identity = [sorted(as_flags(given)), *choices, images]
    if _finished(study) and study.user_attrs["identity"] != identity:
        raise UsageError(
            f"{journal} holds a search with other images or settings. Choose another `output`, or "
            "delete that file."
        )
    study.set_user_attr("identity", identity)
    return study


def _steps(task: Pretraining, minutes: float) -> int:
    steps = measure_pace(task, minutes / 4).steps_in(60 * minutes / _WHOLE_TRIALS)
    return min(max(steps, _FEWEST_STEPS), _MOST_STEPS)


def _finished(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])


def _has_time(done: list[FrozenTrial], minutes: float) -> bool:
    """The default and one other policy are tried in any case."""
    seconds = [trial.user_attrs["seconds"] for trial in done]
    return len(done) < 2 or sum(seconds) + max(seconds[1:]) <= 60 * minutes


def _agreement(done: list[FrozenTrial]) -> float | None:
    """Compares the scores at half time, which every trial reaches."""
    scores: list[Mapping[str, float]] = [trial.user_attrs["at_half_time"] for trial in done]
    truth = [each["labels"] for each in scores if "labels" in each]
    if len(set(truth)) < _FEWEST_RANKED:
        return None
    return float(stats.spearmanr([each["rank"] for each in scores], truth).statistic)
