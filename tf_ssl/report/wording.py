"""How results are put, on the page and in the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

METRIC_NAMES = {
    "top1": "Top-1",
    "top5": "Top-5",
    "mean_per_class": "Mean per-class accuracy",
    "map": "mAP",
}

PLAIN_NUMBERS = {
    "spread": "{:.3f}",
    "cosine": "{:.3f}",
    "rank": "{:.1f}",
    "rel": "{:.3f}",
    "rms": "{:.3f}",
}

Entry = Mapping[str, Any]


def score_text(name: str, value: float) -> str:
    return PLAIN_NUMBERS.get(name, "{:.1%}").format(value)


def with_interval(entry: Entry) -> str:
    """
    >>> with_interval({"score": 0.5, "interval": [0.451, 0.55]})
    '50.0% (45.1-55.0)'
    """
    low, high = entry["interval"]
    return f"{entry['score']:.1%} ({100 * low:.1f}-{100 * high:.1f})"


def comparison_table(
    candidates: Sequence[Entry],
) -> tuple[list[int], dict[str, list[Entry | None]]]:
    """Returns the numbers of labels, and each candidate's entry at each."""
    counts = sorted({entry["labels"] for entry in candidates})
    entries = {(entry["name"], entry["labels"]): entry for entry in candidates}
    names = list(dict.fromkeys(name for name, _ in entries))
    if "stage" not in candidates[0]:  # those of auto are in order already
        names.sort(key=lambda name: (name[:4] != "trai", name))
    return counts, {name: [entries.get((name, count)) for count in counts] for name in names}


def comparison_notes(result: Entry) -> list[str]:
    notes = ["Brackets hold 95% intervals.", *result["notes"]]
    if encoders := "; ".join(f"{k}: {text}" for k, text in result.get("encoders", {}).items()):
        notes[0] += f" Encoders: {encoders}."
    if result.get("chose_the_winner"):
        notes.append(
            "The data has no test split, so the same images choose the winner and score it, and "
            "may have chosen the run's weights. That flatters both a little."
        )
    return notes


def weakest_classes(classes: Sequence[Entry], most: int) -> list[Entry]:
    """Returns the classes by rising recall; those that were not scored come first."""
    return sorted(classes, key=lambda each: -1 if each["recall"] is None else each["recall"])[:most]


def recall_text(entry: Entry) -> str:
    return "not scored" if entry["recall"] is None else f"{entry['recall']:.1%}"


def recall_lines(classes: Sequence[Entry], most: int = 12) -> list[str]:
    shown = weakest_classes(classes, most)
    part = f", the lowest {most} of {len(classes):,}" if len(classes) > most else ""
    lines = [f"  {recall_text(c):>10} of {c['images']:<7,}{c['name']!r}" for c in shown]
    return [f"Recall by class{part}:", *lines] if classes else []


def class_scores(summary: Entry, most: int) -> tuple[str, list[tuple[str, str]]]:
    """Returns a heading for a transfer's weakest classes, and their names and scores."""
    scores = sorted(summary["by_class"].items(), key=lambda each: each[1] or 0)
    part = f", the lowest {most} of {len(scores):,}" if len(scores) > most else ""
    heading = f"{'IoU' if summary['task'] == 'segmentation' else 'AP50'} by class{part}"
    return heading, [(name, "absent" if s is None else f"{s:.1%}") for name, s in scores[:most]]


def class_score_lines(summary: Entry) -> list[str]:
    heading, scores = class_scores(summary, 12)
    return [f"{heading}:", *(f"  {score:>7}  {name!r}" for name, score in scores)]


def scored_on(result: Entry) -> str:
    """Says what an evaluation's score is of."""
    if result["protocol"] != "fewshot":
        return f"{result['images']:,} images"
    episodes = "{episodes:,} {ways}-way {shots}-shot episodes".format(**result["settings"])
    known = len(result["classes_known_to_the_run"])
    caveat = f", {known:,} of them known to the run" if known else ""
    return f"{episodes} of {len(result['classes_used']):,} classes{caveat}"


def size_rows(sizes: Sequence[Entry]) -> list[list[str]]:
    """Returns a heading, and a row for a teacher and for each form of its student."""
    forms = {
        "megabytes": "{:,.1f} MB",
        "milliseconds": "{:,.1f} ms",
        "agreement": "{:.1%}",
        "accuracy": "{:.1%}",
    }
    rows = [
        [
            row["name"],
            *("-" if row[k] is None else form.format(row[k]) for k, form in forms.items()),
        ]
        for row in sizes
    ]
    return [["", "Size", "Latency", "Agreement", "Accuracy"], *rows]
