"""Scores a run's SavedModel by weighted kNN, with TensorFlow and scikit-learn alone.

It shares no code with tf_ssl, so it checks the run's own figure. DATA holds train/ and test/, each
with class subfolders. The bank is the first training images in order of file name.
"""

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.neighbors import KNeighborsClassifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bank", type=int, default=10_000)
    parser.add_argument("--k", type=int, default=20)
    arguments = parser.parse_args()
    model = tf.saved_model.load(arguments.run_dir / "saved_model")

    def embed(split: str, count: int | None) -> tuple[np.ndarray, list[str]]:
        paths = sorted((arguments.data / split).glob("*/*"), key=lambda path: path.name)[:count]
        batches = tf.data.Dataset.from_tensor_slices([str(path) for path in paths])
        vectors = [
            model.from_bytes(b)["embedding"] for b in batches.map(tf.io.read_file).batch(256)
        ]
        return np.concatenate(vectors), [path.parent.name for path in paths]

    classifier = KNeighborsClassifier(
        arguments.k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1)
    )
    accuracy = classifier.fit(*embed("train", arguments.bank)).score(*embed("test", None))
    print(f"kNN (k = {arguments.k}, bank of {arguments.bank:,}): {accuracy:.2%}")


if __name__ == "__main__":
    main()
