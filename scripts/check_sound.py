"""Scores a run of `auto` on sound, its BYOL encoder, and two baselines, with the same labels.

  python scripts/check_sound.py RUN FOLDER

The folder holds labelled/ and test/, with class subfolders.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import fft
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tf_ssl
from tf_ssl.data.decoders import decoding, spectrogram
from tf_ssl.runs import models
from tf_ssl.runs.finished import Run
from tf_ssl.tasks import building


def mfcc_statistics(files: list[Path]) -> np.ndarray:
    """The mean and the deviation over time of 20 cepstral coefficients."""
    spec = tf_ssl.InputSpec(image_size=40, image_width=4)
    bands = (spectrogram.to_pixels(decoding.read_sound(file), spec)[..., 0] for file in files)
    cepstra = [fft.dct(each.astype(float), axis=0, norm="ortho")[:20] for each in bands]
    return np.array([[*each.mean(axis=1), *each.std(axis=1)] for each in cepstra])


def main(run_dir: Path, folder: Path) -> None:
    def probe(embed: Callable[[list[Path]], np.ndarray]) -> float:
        splits = (sorted(folder.glob(f"{name}/*/*")) for name in ("labelled", "test"))
        train, test = ((embed(each), [file.parent.name for file in each]) for each in splits)
        return (
            make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            .fit(*train)
            .score(*test)
        )

    config = Run.open(run_dir / "byol").config
    untrained = models.as_predictor(lambda: building.new_encoder(config, False), config.input)
    scores = {
        "MFCC statistics": probe(mfcc_statistics),
        "The untrained network": probe(untrained.embed),
        "BYOL from scratch": probe(tf_ssl.load(run_dir / "byol").embed),
        "auto": tf_ssl.load(run_dir).evaluate(folder / "test")["score"],
    }
    for name, score in scores.items():
        print(f"| {name} | {100 * score:.1f} |")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
