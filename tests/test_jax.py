"""scripts/train_jax.py, in a process that cannot import TensorFlow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_all_close, largest_change, values, write_colours
from sides import plain_folder

from tf_ssl.cli import command_line
from tf_ssl.runs import config as configs
from tf_ssl.tasks import building

ROOT = Path(__file__).parents[1]
# Nothing is left to chance, since the backends draw different numbers. The two views still differ.
FIXED = ["--crop_area=1", "--crop_ratio=1", "--jitter=0", "--gray=0", "--blur=0"]
SMALL = ["--encoder=resnet8", "--image_size=8", "--batch_size=8", "--steps=3"]
RECIPES = {
    "byol": [f"--flagfile={ROOT}/flags/byol_cifar10.cfg", "--view_size=8", "--hidden_size=16"],
    "sla": [f"--flagfile={ROOT}/flags/sla_cifar10.cfg", "--padding=0", "--flip=1", "--solarize=0"],
}
RECIPES["byol"] += ["--flip=0,1", "--solarize=0,1", "--target_decay=0.5", "--learning_rate=0.003"]
RECIPES["sla"] += ["--held_out=0.001", "--nokeep_best", "--learning_rate=0.01"]
# Stops after the first step and saves the start there, so that both backends have the same weights.
PROGRAM = """
import sys
for name in ("tensorflow", "pillow_heif", "imagecodecs", "platformdirs"):
    sys.modules[name] = None
import numpy as np, train_jax
from sides import jax_step
build = jax_step.build

def from_the_same_start(*arguments):
    model, state = build(*arguments)
    start = iter(np.load("start.npz").values())
    own = ([next(start).astype(each.dtype) for each in group] for group in state[:2])
    return model, state._replace(**dict(zip(("trainable", "others"), own)))

jax_step.build = from_the_same_start
assert train_jax.main([*sys.argv[1:], "--stop_after=0"]) == 3
sys.exit(train_jax.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("method", RECIPES)
def test_three_steps_with_a_resume_equal_those_of_train_step(method, tmp_path):
    for split in ("train", "test"):
        write_colours(tmp_path / "data" / split, 8, 0)
    flags = [*RECIPES[method], *FIXED, *SMALL, "--data=data", "--run_dir=run"]
    given = command_line.parse(flags, configs.all_groups(), "")
    chosen = configs.config_of({"schedule": "cosine", "precision": "float32"} | given)
    classes = {"num_classes": 3} if method == "sla" else {}
    model = building.method(chosen, building.new_encoder(chosen, any_size=False), **classes)
    variables = model.trainable_variables + model.non_trainable_variables
    np.savez(tmp_path / "start.npz", *(start := values(variables)))

    environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts"), "KERAS_BACKEND": "jax"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *flags], cwd=tmp_path, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert {"byol": "knn", "sla": "ag"}[method] in json.loads(done.stdout)

    model.compile(building.optimizer(chosen, 3))
    model.fit(*plain_folder.read(tmp_path / "data" / "train"), batch_size=8, verbose=0)
    weights = [i for i, each in enumerate(variables) if keras.backend.is_float_dtype(each.dtype)]
    saved, expected = np.load(tmp_path / "run" / "state.npz"), values(variables)
    assert_all_close([saved[f"arr_{i}"] for i in weights], [expected[i] for i in weights], 1e-4)
    assert largest_change(start[:5], expected[:5]) > 1e-3
