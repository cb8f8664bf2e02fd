"""Compares labelling the images that `similar --to_label` proposes with labelling random ones.

  python scripts/check_labelling.py TRAIN.npz TEST.npz [--count=100]

The files are from tf_ssl.embed, on class subfolders. Each choice of images gets the same logistic
regression, whose penalty is chosen by cross-validation on those images alone.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold

from tf_ssl.analysis import neighbours


def load(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as arrays:
        return arrays["embeddings"], np.array([Path(name).parent.name for name in arrays["paths"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    (features, labels), test = load(options.train), load(options.test)
    warnings.simplefilter("ignore")  # the weakest penalties do not converge

    choosers = {
        "Proposed": lambda seed: neighbours.most_useful(
            features, options.count, features[:0], seed
        ),
        "Random": lambda seed: np.random.default_rng(seed).permutation(len(labels))[
            : options.count
        ],
    }
    for name, choose in choosers.items():
        folds = KFold(5, shuffle=True, random_state=0)
        probe = GridSearchCV(LogisticRegression(), {"C": np.logspace(-3, 2, 6)}, cv=folds)
        scores = [
            100 * probe.fit(features[r], labels[r]).score(*test) for r in map(choose, range(5))
        ]
        print(f"{name}: {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}", np.round(scores, 1))
