"""Measures doubt, proposed labels and the audit, on the runs that few_labels.py has left.

  python scripts/check_production.py RUN:FOLDER [RUN:FOLDER ...]

Each folder holds the set of its run as train/ and test/, both with class subfolders.
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np

import tf_ssl
from tf_ssl.analysis.neighbours import most_doubtful
from tf_ssl.data.sampling import rank_in_class
from tf_ssl.evaluation.logistic import Head
from tf_ssl.runs.finished import Run
from tf_ssl.workflows.audit import AuditConfig, audit
from tf_ssl.workflows.auto import heads

DRAWS, ROUNDS, PER_ROUND = 3, 3, 20


def embedded(run: Run, folder: Path) -> tuple[np.ndarray, np.ndarray, list[Path]]:
    paths = [*map(Path, (model := tf_ssl.load(run.path)).predict(folder).paths)]
    return (
        model.embed(folder),
        np.array([run.class_names.index(x.parent.name) for x in paths]),
        paths,
    )


def labelling(run: Run, folder: Path, rng: np.random.Generator) -> list[float]:
    """Returns the accuracy with five labels a class, and with 60 more: random, or proposed."""
    (features, labels, _), test = embedded(run, folder / "train"), embedded(run, folder / "test")

    def fit(known: np.ndarray) -> Head:
        rows = np.concatenate([known, np.setdiff1d(np.arange(len(labels)), known)])
        kinds = run.config.as_dict()["kinds"]
        ways = heads.ways_to_fit(features[rows], kinds, labels[known], labels.max() + 1, False)
        return ways[heads.WITH_POOL](np.zeros(len(known), bool))

    known = np.flatnonzero(rank_in_class(labels, rng) < 5)
    rest = np.setdiff1d(np.arange(len(labels)), known)
    first = head = fit(known)
    at_random = fit(np.append(known, rng.choice(rest, ROUNDS * PER_ROUND, replace=False)))
    for _ in range(ROUNDS):
        rest = np.setdiff1d(rest, known)
        proposed = most_doubtful(features[rest], head(features[rest]), PER_ROUND, seed=0)
        head = fit(known := np.append(known, rest[proposed]))
    return [np.mean(each(test[0]).argmax(axis=1) == test[1]) for each in (first, at_random, head)]


def found_by_the_audit(run: Run, folder: Path, rng: np.random.Generator) -> float:
    """A tenth of 20 labels a class are made wrong. Returns their share in the top tenth."""
    _, labels, paths = embedded(run, folder.absolute() / "train")
    rows = rng.permutation(np.flatnonzero(rank_in_class(labels, rng) < 20))
    wrong, count = rows[: len(rows) // 10], len(run.class_names)
    labels[wrong] = (labels[wrong] + rng.integers(1, count, len(wrong))) % count
    with tempfile.TemporaryDirectory() as scratch:
        with (table := Path(scratch, "labels.csv")).open("w", newline="") as file:
            cells = [(paths[row], run.class_names[labels[row]], "") for row in rows]
            csv.writer(file).writerows([("path", "label", "subfolder"), *cells])
        ranked = audit(run, AuditConfig.of({"run_dir": run.path, "output": "-", "data": table}))
        top = {Path(row[0]).resolve() for row in ranked[: len(wrong)]}
    return float(np.mean([paths[row].resolve() in top for row in wrong]))


def main(pairs: list[list[str]]) -> None:
    print("| | Others sure | 5 a class | 60 random | 60 proposed | Audit |\n|" + "---|" * 6)
    for name, folder in pairs:
        run, model = Run.open(name), tf_ssl.load(name)
        others = [model.predict(f"{other}/test").unsure for _, other in pairs if other != folder]
        draws = [
            [*labelling(run, Path(folder), rng), found_by_the_audit(run, Path(folder), rng)]
            for rng in map(np.random.default_rng, range(DRAWS))
        ]
        shares = [1 - np.concatenate(others).mean(), *np.mean(draws, axis=0)]
        print(
            f"| {Path(folder).name} |",
            " | ".join(f"{100 * x:.1f}" for x in shares),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main([each.split(":") for each in sys.argv[1:]])
