"""Flags, recipes and mistakes."""

import subprocess
import sys
import typing
from pathlib import Path

import keras
import pytest
from helpers import tiny_encoder, write_images
from hypothesis import given
from hypothesis import strategies as st

from tf_ssl import train
from tf_ssl.cli import command_line
from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import as_flags
from tf_ssl.methods.table import ENTRIES
from tf_ssl.runs import config as configs
from tf_ssl.runs import directory, request

RECIPES = sorted((Path(__file__).parents[1] / "flags").glob("*.cfg"))


def parse(*arguments):
    values = command_line.parse(list(arguments), configs.all_groups(), "")
    return configs.without_overridden(values, command_line.typed(arguments))


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_images(tmp_path / "one", 1)
    write_images(tmp_path / "flat", 3)
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text("words")
    (tmp_path / "broken.keras").write_text("no model")
    tiny_encoder().save(tmp_path / "tiny.keras")
    write_images(tmp_path / "one_class" / "train" / "cat", 4)
    keras.Sequential([keras.Input((8, 12, 3)), keras.layers.Flatten()]).save(
        tmp_path / "wide.keras"
    )
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data=missing", "missing does not exist"),
        ("--data=empty", "empty is empty"),
        ("--data=texts", "no readable training image"),
        ("--data=one", "only one readable"),
        ("--data=tiny.keras", "is a file"),
        ("--data=", "--data is empty"),
        ("--labeled=flat", "nothing to score on"),
        ("--method=sla --data=flat", "needs labels"),
        ("--method=sla --data=one_class", "one class or none"),
        ("--method=sla --encoder=wide.keras", "Quarter turns need square"),
        ("--method=sla --transforms=mirror", "Unknown transform 'mirror'"),
        ("--method=sla --transforms=90,0", "must start with 0"),
        ("--method=sla --flip=0,1", "one view"),
        ("--method=sla --target_decay=0.9", "does not use --target_decay"),
        ("--method=supervised --transforms=rotation", "does not use --transforms"),
        ("--cutout=4", "byol does not use --cutout"),
        ("--method=sla --nodistill --beta=2", "only with --distill"),
        ("--method=da --hue=0.2", "only with --jitter"),
        ("--drops=0.5", "only with --schedule=drops"),
        ("--encoder=empty", "encoder.keras does not exist"),
        ("--method=dino", "--method must be one of byol"),
        ("--encoder=resnet19", "Unknown encoder"),
        ("--encoder=keras:Nonesuch", "keras.applications has no"),
        ("--method=simclr --target_decay=0.9", "does not use"),
        ("--encoder=missing.keras", "does not exist"),
        ("--encoder=broken.keras", "broken.keras is damaged"),
        ("--encoder=tiny.keras --image_size=32", "8 x 8 pixels only"),
        ("--epochs=1 --minutes=1", "Give only one"),
        ("--steps=0", "--steps must be 1 or more"),
        ("--steps=1.5", "whole number"),
        ("--learning_rate=nan", "--learning_rate must be"),
        ("--blur=1,1,1", "one number or two"),
        ("--epoch=3", "Did you mean: epochs"),
        ("--steps=3 flat", "Unexpected argument 'flat'"),
        ("--flagfile=missing.cfg", "missing.cfg"),
        ("--devices=tpu", "--devices must be"),
        ("--devices=gpu:99", "GPUs that TensorFlow finds"),
        ("--devices=cpu:2 --batch_size=7", "multiple of 2"),
        ("--accumulate=3 --batch_size=8", "in 3 parts"),
        ("--integer_range=4095", "LOW,HIGH"),
        ("--float_range=1,0", "LOW,HIGH"),
        ("--run_dir=flat", "never overwritten"),
        ("--run_dir=tiny.keras/run", "not a folder"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(arguments, message, workplace):
    before = set(workplace.rglob("*"))
    with pytest.raises(UsageError, match=message):
        train.main(arguments.split())
    assert set(workplace.rglob("*")) == before


@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--method=x", 2), ("--data=x", 2)])
def test_help_and_mistakes_are_answered_before_tensorflow_loads(flag, status, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    command = [sys.executable, "-m", "tf_ssl.train", flag]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    assert len(done.stderr.splitlines()) == (1 if status else 0)
    assert ("--target_decay=0.99" in done.stdout) == (status == 0)


def test_the_default_run_directory_follows_the_flags(workplace):
    def place(**flags):
        return request.make({"data": "flat"} | flags).run_dir

    assert place().parent == Path("runs")
    assert place().name.startswith("byol-flat-")
    assert place() == place(data=str(workplace / "flat"), method="byol", devices="cpu:2")
    assert len({place(), place(seed=1), place(data="one")}) == 3


def test_the_command_line_overrides_a_flag_file(tmp_path):
    (tmp_path / "a.cfg").write_text("# comment\n--minutes=10\n--blur=1,0.1\n--seed=1\n")
    values = parse(f"--flagfile={tmp_path / 'a.cfg'}", "--steps", "5", "--seed=2")
    assert values == {"steps": 5, "blur": (1.0, 0.1), "seed": 2}


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_recipes_are_valid_and_say_how_to_run_them(recipe):
    for overrides in (
        [],
        ["--method=supervised", "--schedule=cosine", "--minutes=1", "--jitter=0"],
    ):
        configs.check_given(parse(f"--flagfile={recipe}", *overrides))
    assert f"--flagfile=flags/{recipe.name}" in recipe.read_text()


def any_value(field):
    low, high, choices = (field.metadata[key] for key in ("low", "high", "choices"))
    low, high, kinds = max(low, -1e6), min(high, 1e6), typing.get_args(field.type) or [field.type]
    if choices:
        return st.sampled_from(choices)
    if field.name.endswith("_range"):
        return st.tuples(st.floats(-1e6, 0), st.floats(1, 1e6))
    if field.name == "channels":
        return st.lists(st.integers(low, high), min_size=1, max_size=4).map(tuple)
    if kinds[0] is int:
        return st.integers(int(low), int(high))
    if kinds[0] is not float:
        return st.booleans() if kinds[0] is bool else st.text(min_size=1)
    if typing.get_origin(field.type) is tuple or typing.get_origin(kinds[-1]) is tuple:
        return st.tuples(*[st.floats(low, high)] * 2)
    return st.floats(low, high)


@given(st.sampled_from(list(ENTRIES)), st.data())
def test_settings_survive_the_trip_to_config_json_and_back(tmp_path_factory, method, data):
    groups, folder = configs.all_groups([method]), tmp_path_factory.mktemp("config")
    fields = {k: v for group in groups for k, v in group.fields().items()}
    fields = {name: field for name, field in fields.items() if not field.metadata["internal"]}
    values = {name: data.draw(any_value(field), label=name) for name, field in fields.items()}
    directory.write_config(folder, values, values, ["a", "b"])
    config = directory.read_config(folder)
    assert (
        repr({name: config[name] for name in values}) == repr(config["requested"]) == repr(values)
    )
    assert command_line.parse(as_flags(config["requested"]), groups, "") == values
