import shutil

import numpy as np
import pytest
import tensorflow as tf
from helpers import CLASSES, write_colours, write_images

from tf_ssl import tune
from tf_ssl.augment.settings import ViewSettings
from tf_ssl.cli import command_line
from tf_ssl.core import budget
from tf_ssl.core.errors import UsageError
from tf_ssl.runs import config as configs
from tf_ssl.workflows.search import policies, trials


def read(path):
    return command_line.parse([f"--flagfile={path}"], configs.all_groups(), "")


@pytest.fixture
def tried(monkeypatch):
    """Stands in for training: each trial takes a minute, and scores by `tried.score`."""

    class Tried(list):
        score = staticmethod(lambda policy: 1 - abs(policy["crop_area"] - 0.6) - policy["gray"])
        stop_at, pruned = None, 0

    def run(self, policy, steps, goes_on):
        if len(seen) == seen.stop_at:
            raise KeyboardInterrupt
        seen.append(policy)
        score = seen.score(policy)
        scores = {"labels": score, "rank": 2 + score}
        seen.pruned += not (is_promising := goes_on(scores))
        return scores if is_promising else None

    seen = Tried()
    monkeypatch.setattr(trials.Trials, "run", run)
    monkeypatch.setattr(budget, "time", type("Clock", (), {"monotonic": lambda: 60 * len(seen)}))
    return seen


def search(tiny, data, output, *flags):
    assert tune.main([tiny, f"--data={data}", f"--output={output}", "--steps=4", *flags]) == 0
    found = read(output)
    configs.check_given(found)
    assert found.pop("split_seed") == 0
    return found


def test_the_best_policy_is_written_and_poor_ones_are_stopped(tried, tiny, colours, tmp_path):
    found = search(tiny, colours, tmp_path / "f.cfg", "--minutes=20", "--flip=0.25")
    assert len(tried) == 20
    assert tried.pruned > 3
    assert found == max(tried, key=tried.score)
    assert tried.score(found) > 0.85
    assert {policy["flip"] for policy in tried} == {0.25}
    assert "with labels: 1.00" in (tmp_path / "f.cfg").read_text()


def test_the_default_is_tried_first_and_needs_a_clear_lead_to_lose(
    tried, run, tiny, colours, tmp_path, capsys
):
    tried.score = lambda policy: 0.5 + 0.01 * policy["turn"]
    found = search(tiny, colours, tmp_path / "f.cfg", "--minutes=6")
    assert "the default is kept" in capsys.readouterr().out
    config = run(tiny, f"--data={colours}", "--steps=1").config
    assert found == tried[0]
    assert all(np.array_equal(value, config[name]) for name, value in found.items())


@pytest.mark.parametrize("stop_at", [0, 2, 7])
def test_a_stopped_search_goes_on_as_it_would_have(stop_at, tried, tiny, colours, tmp_path):
    search(tiny, colours, tmp_path / "whole.cfg", "--minutes=9")
    expected, tried.stop_at = tried[:], stop_at
    tried.clear()
    with pytest.raises(KeyboardInterrupt):
        search(tiny, colours, tmp_path / "f.cfg", "--minutes=9")
    tried.stop_at = None
    search(tiny, colours, tmp_path / "f.cfg", "--minutes=9")
    assert tried == expected
    search(tiny, colours, tmp_path / "f.cfg", "--minutes=11")
    assert len(tried) == 11
    with pytest.raises(UsageError, match="other images or settings"):
        search(tiny, colours, tmp_path / "f.cfg", "--seed=1")


def test_test_images_take_no_part_and_the_file_trains(run, tiny, colours, tmp_path):
    other = shutil.copytree(colours, tmp_path / "other")
    for path in other.glob("test/*/1*.png"):
        path.unlink()
    for name, data in (("a.cfg", colours), ("b.cfg", other)):
        search(tiny, data, tmp_path / name, "--minutes=0.01")
    assert "scored by labels" in (tmp_path / "a.cfg").read_text()
    assert (tmp_path / "a.cfg").read_text() == (tmp_path / "b.cfg").read_text()
    assert run(tiny, f"--flagfile={tmp_path / 'a.cfg'}", "--steps=1").status == 0


def test_labels_rank_the_trials_even_where_a_class_has_one_group_left(
    tried, tiny, tmp_path, capsys
):
    for i, name in enumerate(CLASSES):
        for j in range(2):
            write_colours(tmp_path / "made", 15, 2 * i + j, [name])
            shutil.move(tmp_path / "made" / name, tmp_path / "data" / name / f"slide{i}{j}")
    search(tiny, tmp_path / "data", tmp_path / "f.cfg", "--minutes=2")
    assert "scored by labels" in (printed := capsys.readouterr()).out
    assert "within groups" in printed.err


def test_a_batch_too_large_is_named_and_a_smaller_one_may_follow(
    tried, tiny, colours, tmp_path, monkeypatch
):
    def out_of_memory(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating")

    with monkeypatch.context() as patch:
        patch.setattr(trials.Trials, "run", out_of_memory)
        with pytest.raises(UsageError, match="Lower --batch_size"):
            search(tiny, colours, tmp_path / "f.cfg", "--batch_size=32")
    search(tiny, colours, tmp_path / "f.cfg", "--batch_size=8", "--minutes=2")
    assert len(tried) == 2


def test_without_labels_it_says_so(tried, tiny, tmp_path, capsys):
    flat = write_images(tmp_path / "flat", 12)
    search(tiny, flat, tmp_path / "f.cfg", "--minutes=2", "--jitter=0")
    assert "without labels" in capsys.readouterr().out
    with pytest.raises(UsageError, match="labelled training images"):
        search(tiny, flat, tmp_path / "g.cfg", "--score=labels")


@pytest.mark.parametrize("name", ["f.cfg", "f.cfg.trials"])
def test_other_files_are_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text("--steps=5\n")
    with pytest.raises(UsageError, match="holds something else"):
        tune.main([f"--output={tmp_path / 'f.cfg'}"])
    assert (tmp_path / name).read_text() == "--steps=5\n"


def test_every_start_is_a_valid_point_of_the_space():
    for start in policies.STARTS:
        assert ViewSettings(**policies.from_parameters(start)).crop_area == start["crop_area"]
        assert all(
            policies.SPACE[name]._contains(policies.SPACE[name].to_internal_repr(value))
            for name, value in start.items()
        )
