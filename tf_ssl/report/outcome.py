"""Puts the results of runs and evaluations into words. Loads without Keras."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_ssl.evaluation import verdict
from tf_ssl.report import wording
from tf_ssl.report.wording import score_text
from tf_ssl.runs import directory
from tf_ssl.runs.finished import Run, StoredClassifier

_ADVICE = {
    verdict.LEARNED: "The model is clearly better than at its start.",
    verdict.NO_GAIN: "Training made no clear difference. Train longer, or score on more images.",
    verdict.WORSE: "Lower `learning_rate`, or turn off augmentation that hides what matters.",
    verdict.COLLAPSED: "Do not use it. Lower `learning_rate`, or raise BYOL's `target_decay`.",
}


def describe(summary: Mapping[str, Any], run_dir: Path) -> str:
    before, after = summary["before"], summary["after"]
    lines = [f"Scores on {summary['scored_on']}:", f"{'':14}{'before':>8}{'after':>8}"]
    lines += [
        f"  {name:12}{score_text(name, before[name]):>8}{score_text(name, after[name]):>8}"
        for name in after
    ]
    lines += wording.recall_lines(summary.get("classes", []))
    lines += wording.class_score_lines(summary) if summary.get("by_class") else []
    for name, *cells in wording.size_rows(summary["sizes"]) if "sizes" in summary else ():
        lines.append(f"{name:16}" + "".join(f"{cell:>12}" for cell in cells))
    lines += remarks(summary)
    model = "model.keras" if "task" in summary else "encoder.keras"
    lines.append(f"Saved {model}, saved_model/ and report.html in {run_dir}")
    return "\n".join([*lines, f"Verdict: {verdict_text(summary)}"])


def verdict_text(summary: Mapping[str, Any]) -> str:
    if summary["diverged_at_step"] and summary["verdict"] == verdict.NO_GAIN:
        return f"{verdict.NO_GAIN}. Training diverged before it had made a clear difference."
    if summary["weights_of_step"] == 0 < summary["steps"] and "task" not in summary:
        return f"{summary['verdict']}. Nothing beat the starting encoder, so that one is kept."
    return f"{summary['verdict']}. {_ADVICE[summary['verdict']]}"


def remarks(summary: Mapping[str, Any]) -> list[str]:
    lines, after = [], summary["after"]
    if "view_match" in after:
        lines.append("view_match cannot show that the features suit your task; `labeled` can.")
    if 0 < (kept := summary["weights_of_step"]) != summary["steps"]:
        where = "by view_match" if "view_match" in after else "on validation images"
        lines.append(f"The weights of step {kept:,} are kept: they did best {where}.")
        if "view_match" not in after and "test" not in summary["scored_on"]:
            lines.append("The score is of those images too, which flatters it a little.")
    if summary.get("balance", "none") != "none":
        lines.append(
            f"Rare classes were favoured (`balance={summary['balance']}`), so the verdict "
            "rests on balanced accuracy, the mean recall of the classes."
        )
    if summary.get("balance", "none") != "none" and summary["verdict"] == verdict.NO_GAIN:
        fewest = min(each["images"] for each in summary["classes"] if each["images"])
        lines += [f"A class is scored on {fewest} images, too few to prove a gain."] * (fewest < 10)
    if blind := summary.get("blind"):
        guess = "mean depth" if summary["task"] == "depth" else "commonest class"
        lines.append(
            f"To count as learned, a model must also beat a fixed guess: the training images' "
            f"{guess} at each place, whose {summary['metric']} is {blind[summary['metric']]:.1%}."
        )
    if "one_shot" in after:
        lines.append("To classify new classes, give tf_ssl.predict a few examples as `support`.")
    if "ag" in after:
        passes = summary["passes_per_image"]
        lines.append(
            f"The exported head is {summary['head']}, the best on validation images. It runs the "
            f"encoder {'once' if passes == 1 else f'{passes} times'} per image."
        )
    if confused := summary.get("transforms_not_told_apart"):
        lines.append(
            f"The model cannot tell the transforms {', '.join(confused)} from the original image. "
            "If these images have no 'up', SLA acts as plain augmentation here, at several times "
            "the cost: compare with `method=supervised` before you ship it."
        )
    if summary["diverged_at_step"]:
        lines.append(
            f"Stopped: training was not finite from step {summary['diverged_at_step']:,} on. "
            f"The last good state, of step {summary['steps']:,}, is kept. Lower `learning_rate`."
        )
    return lines


def describe_evaluation(result: Mapping[str, Any]) -> str:
    lines = []
    if "candidates" in result:
        counts, rows = wording.comparison_table(result["candidates"])
        width = max(map(len, rows)) + 2
        lines.append(f"{'Labels':{width}}" + "".join(f"{count:>20,}" for count in counts))
        for name, entries in rows.items():
            cells = (wording.with_interval(entry) if entry else "not run" for entry in entries)
            lines.append(f"{name:{width}}" + "".join(f"{cell:>20}" for cell in cells))
        lines += wording.comparison_notes(result)
    metric = wording.METRIC_NAMES[result["metric"]]
    lines.append(f"{metric}: {wording.with_interval(result)} on {wording.scored_on(result)}")
    if "classes" in result:
        lines.append(f"Balanced accuracy: {result['mean_per_class']:.1%}")
        lines += wording.recall_lines(result["classes"])
    if kept := result.get("classifier"):
        use = "now use it" if result["is_default"] else f"use it with `classifier={kept}`"
        lines.append(f"The classifier is kept as {kept}; predict and export {use}.")
    return "\n".join([*lines, *filter(None, [result.get("verdict")])])


def verdict_on(run: Run, classifier: StoredClassifier | None) -> str:
    """Returns what was found of one of the run's classifiers, or else of the run."""
    for result in directory.read_evaluations(run.path).values() if classifier else ():
        if classifier and result.get("classifier") == classifier.folder.name:
            return describe_evaluation(result | {"classifier": None})
    return describe(run.summary, run.path) if "after" in run.summary else run.summary["verdict"]
