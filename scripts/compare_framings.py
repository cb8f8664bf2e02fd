"""Compares ways to bring photos of any shape to a network's input, at equal numbers of pixels.

  python scripts/compare_framings.py FOLDER_OF_CLASSES [...]

It prints the cross-validated accuracy of a linear probe on the stock ResNet-18. Give it training
images, since the default was chosen by this.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

import tf_ssl

SIDE = 128


def main(folder: Path) -> None:
    files = sorted(folder.glob("*/*"))
    images, labels = [Image.open(f).convert("RGB") for f in files], [f.parent.name for f in files]
    aspect = np.median([image.width / image.height for image in images])
    typical = round(SIDE * aspect**0.5), round(SIDE / aspect**0.5)
    encoder, square = tf_ssl.pretrained("hf:timm/resnet18.a1_in1k"), (SIDE, SIDE)
    for name, frame in {
        "crop": lambda image: ImageOps.fit(image, square),
        "stretch": lambda image: image.resize(square),
        "pad": lambda image: ImageOps.pad(image, square, color=(124, 116, 104)),
        f"stretch to {typical}": lambda image: image.resize(typical),
    }.items():
        features = encoder.predict(np.array([*map(frame, images)], np.float32), verbose=0)
        folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=3, random_state=0)
        scores = cross_val_score(LogisticRegression(max_iter=500), features, labels, cv=folds)
        print(f"{folder} {name}: {scores.mean():.1%}", flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        main(Path(each))
