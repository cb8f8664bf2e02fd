"""Writes tests/reference/addons.npz: what tensorflow-addons makes of a small test image.

tensorflow-addons does not load beside TensorFlow 2.16 or later, so this script installs it, with
TensorFlow 2.15, in an environment of its own and runs itself there. Start it with Python 3.11:

  python3.11 scripts/addons_reference.py
"""

import importlib.util
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

REQUIREMENTS = ["tensorflow==2.15.1", "tensorflow-addons==0.23.0"]
OUTPUT = Path(__file__).resolve().parents[1] / "tests" / "reference" / "addons.npz"


def write_references() -> None:
    import numpy as np
    import tensorflow_addons as tfa

    # Smooth ramps under noise, so that both shifts and local filters show.
    rows, columns = np.mgrid[:20, :24]
    ramps = np.stack([6 * rows + 20, 5 * columns + 40, 3 * (rows + columns)], axis=-1)
    image = (ramps + np.random.default_rng(0).integers(0, 90, ramps.shape)).astype(np.uint8)

    references = {"image": image}
    for sigma, taps in ((0.1, 3), (0.8, 5), (2.0, 23)):
        references[f"blur {sigma} {taps}"] = tfa.image.gaussian_filter2d(
            image.astype(np.float32) / 255, taps, sigma, padding="CONSTANT"
        )
    for y, x in ((0, 0), (9, 11), (19, 20)):
        references[f"cutout {y} {x}"] = tfa.image.cutout(image[None], 8, (y, x), 99)[0]
    references["equalize"] = tfa.image.equalize(image)
    for factor in (0.1, 1.9):
        references[f"sharpness {factor}"] = tfa.image.sharpness(image, factor)
    references["shear_y"] = tfa.image.shear_y(image, 0.27, replace=128)
    references["translate"] = tfa.image.translate(image, (5, -3), fill_value=128)
    references["rotate"] = tfa.image.rotate(image, np.radians(20), fill_value=128)
    np.savez_compressed(OUTPUT, **references)
    print(f"Wrote {len(references) - 1} references to {OUTPUT}")


def rerun_in_own_environment() -> None:
    if sys.version_info[:2] != (3, 11):
        sys.exit("Run this with Python 3.11, the last that tensorflow-addons supports.")
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = Path(folder, "bin", "python")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        subprocess.run([python, __file__], check=True)


if __name__ == "__main__":
    if importlib.util.find_spec("tensorflow_addons"):
        write_references()
    else:
        rerun_in_own_environment()
