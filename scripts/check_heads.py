"""Scores few-shot encoders under every head, to tell a poor encoder from a poor head.

  python scripts/check_heads.py CIFAR100 RUN [RUN ...]

It uses 5-way 5-shot episodes of CIFAR-FS's validation classes, the same for every run and head.
"""

import sys
from pathlib import Path

from tf_ssl.augment import transform_sets
from tf_ssl.data import class_splits, sources
from tf_ssl.data.sampling import Episode
from tf_ssl.data.spec import ReadingSettings
from tf_ssl.evaluation import episodes
from tf_ssl.evaluation.solvers import FewShotHead
from tf_ssl.runs import finished
from tf_ssl.workflows.candidates import FrozenEncoder

_EPISODE, _EPISODES = Episode(ways=5, shots=5, queries=15), 500
_ROTATIONS = transform_sets.members("rotation")
HEADS = {
    f"{solver}{words}": FewShotHead(solver, _ROTATIONS[:count])
    for solver in ("svm", "ridge")
    for words, count in (("", 1), (" with SLA", 4))
}


def scores(data: str, run_dir: str) -> list[float]:
    run, source = finished.Run.open(run_dir), sources.open_source(data)
    names = sorted(class_splits.standard(source, "cifar_fs")["val"])
    pooled, encoder = class_splits.pooled(source, {"all": names}), FrozenEncoder.of(run)
    images = sources.read(pooled, encoder.spec, ReadingSettings(), names).splits["all"]
    features = episodes.under_transforms(encoder.model, HEADS["svm with SLA"], encoder.spec)(images)
    return [
        episodes.accuracies(
            features[:, : len(head.transforms)], images.labels, head, _EPISODE, _EPISODES
        ).mean()
        for head in HEADS.values()
    ]


def main(data: str, *run_dirs: str) -> None:
    print("| | " + " | ".join(HEADS) + " |\n|---|" + "---|" * len(HEADS))
    for run_dir in run_dirs:
        cells = (f"{100 * score:.1f}" for score in scores(data, run_dir))
        print(f"| {Path(run_dir).name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main(*sys.argv[1:])
