"""`auto` on frozen networks, with tiny ones in place of the hub's; and label propagation."""

import csv
import itertools
import json
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import CLASSES, browser_page, decoded, evaluated, write_colours, write_images
from jinja2.utils import htmlsafe_json_dumps
from PIL import Image
from playwright.sync_api import sync_playwright

import tf_ssl
from tf_ssl import audit, auto, train
from tf_ssl.analysis.propagation import FeatureSpace, can_tell_apart
from tf_ssl.core.keras_compat import all_layers
from tf_ssl.data import class_splits, sources
from tf_ssl.data.groups import Groups
from tf_ssl.data.spec import CacheSettings
from tf_ssl.evaluation.feature_cache import FeatureCache
from tf_ssl.training import processor
from tf_ssl.workflows.auto import heads
from tf_ssl.workflows.auto.embedding import Embedder

pytestmark = pytest.mark.usefixtures("tiny_networks")


def clusters(sizes, seed):
    """Each class is a long streak, so that one labelled point says little of the rest."""
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    points = rng.normal(0, 0.3, (len(labels), 20)) + 2.5 * np.eye(20)[labels]
    points[:, -1] = rng.normal(0, 3, len(labels))
    return np.float32(points + 5), labels


@pytest.mark.parametrize("sizes", [(100, 100, 100), (240, 60, 30)])
@pytest.mark.parametrize("seed", range(3))
def test_the_pool_makes_up_for_few_labels_even_with_skew_and_strangers(sizes, seed):
    points, labels = clusters([*sizes, 30], seed)  # the last class has no label
    known = np.where(np.isin(np.arange(len(labels)), np.cumsum([0, *sizes[:-1]])), labels, -1)
    space, (new, truth) = FeatureSpace(points, [(20, 1.0)]), clusters(sizes, 100 + seed)
    with_pool, alone = (
        np.mean(head(new).argmax(axis=1) == truth)
        for head in (
            space.propagate(known, np.zeros((len(known), 3)), known < -1),
            space.linear_probe(known, 3, False),
        )
    )
    assert with_pool >= max(alone - 0.01, 0.8)


def test_the_projector_shrinks_what_differs_between_views_as_numpy_does():
    points, labels = clusters([60] * 3, 0)
    noise = np.random.default_rng(0).normal(0, 6, (2, len(points), 4)).astype(np.float32)
    first, second = (np.hstack([points[:, :16], each]) for each in noise)
    known = np.where(np.arange(180) % 60 == 0, labels, -1)
    space = FeatureSpace(first, [(20, 1.0)])
    before, after = (
        np.abs(each.propagate(known, np.zeros((180, 3)), known < -1).kernel)
        for each in (space, space.blind_to(second - first))
    )
    assert after[16:].sum() / after[:3].sum() < 0.3 * before[16:].sum() / before[:3].sum()


@pytest.mark.parametrize("seed", range(10))
def test_a_transform_is_told_apart_only_if_it_moves_all_images_far_and_alike(seed):
    one, other = np.random.default_rng(seed).normal(size=(2, 64, 500))
    assert not can_tell_apart(one, one)
    assert not can_tell_apart(one, one + other)
    assert not can_tell_apart(one, one + 0.1 * other + 0.05)  # a scanner's faint stripes
    assert can_tell_apart(one, one + other + 0.3)


def test_cross_validation_finds_random_labels_no_better_than_chance(tmp_path):
    for name in "abcd":
        write_images(tmp_path / "data" / name, 25, size=8, seed=ord(name))
    images, features = decoded("data", 8).splits["train"], clusters([100] * 4, 0)[0]
    features = np.random.default_rng(0).permutation(features)
    folds = heads.folds_of(images, Groups("none"), 0)
    truth = np.concatenate([images.labels[fold.scored] for fold in folds])
    assert len(truth) == 100
    for way in heads.ways_to_fit(
        features, [(10, 1.0), (10, 0.5)], images.labels, 4, False
    ).values():
        assert np.mean(heads.out_of_fold(way, folds, features, 100).argmax(axis=1) == truth) < 0.36


def test_no_fold_is_scored_on_the_group_or_a_copy_of_what_it_trains_on(tmp_path):
    for number in range(12):
        write_images(tmp_path / "data" / "ab"[number % 2] / f"patient{number}", 3, 8, number)
    shutil.copy("data/a/patient0/000.png", "data/a/patient2/copy.png")
    images, groups = decoded("data", 8).splits["train"], Groups("auto", ["a", "b"])
    folds = heads.folds_of(images, groups, 0)
    assert sum(fold.scored.sum() for fold in folds) >= 35
    for hidden, scored in folds:
        assert groups.present(images[scored]).isdisjoint(groups.present(images[~hidden]))
        assert not np.isin(images[scored].digests, images[~hidden].digests).any()


def test_features_are_computed_once_and_survive_a_torn_write(tmp_path):
    def cached(key="a"):
        return FeatureCache(encode, 3, key, CacheSettings(cache_dir=str(tmp_path / "cache")))

    def encode(images):
        counts.append(len(images))
        return images.centres().mean(axis=(1, 2))

    counts, images = [], decoded(write_images(tmp_path / "images", 6)).splits["train"]
    first = cached()(images[:4])
    (file,) = (tmp_path / "cache").glob("features-" + "?" * 16)
    file.write_bytes(file.read_bytes()[:-1])
    np.testing.assert_array_equal(cached()(images)[:4], first)
    np.testing.assert_array_equal(cached()(images), cached("other")(images))
    assert counts == [4, 3, 6]


def test_auto_uses_every_label_and_the_pool_and_states_what_to_expect(colours, tmp_path, capsys):
    write_colours(tmp_path / "labelled", 5, 20)
    flags = [f"--data={colours}", "--labeled=labelled", "--run_dir=run", "--image_size=16"]
    assert auto.main(flags) == 0
    assert "by cross-validation on 15 labelled images" in (first := capsys.readouterr().out)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["images_trained_on"], summary["unlabelled_images"]) == (15, 120)
    page = (tmp_path / "run" / "report.html").read_text()
    assert all(
        x in page for x in ("Expected top-1", "tf_ssl.auto --data", "usual script", " MB, and")
    )
    assert CLASSES[0] not in page

    model = tf_ssl.load("run")
    assert model.evaluate(colours / "test")["score"] > 0.9
    with pytest.raises(tf_ssl.UsageError, match="trained on every image"):
        model.evaluate("labelled")
    assert evaluated(run_dir=["run"], data=colours, protocol="logistic")["is_default"] is False
    assert auto.main(flags) == 0
    assert capsys.readouterr().out.splitlines()[:5] == first.splitlines()[:5]
    with pytest.raises(tf_ssl.UsageError, match="is a run of"):
        train.main(["--run_dir=run"])
    assert [each.name for each in Path("run/classifiers").iterdir() if "early" in each.name] == []


def test_test_images_are_scored_and_change_nothing_that_is_learned(colours, tmp_path):
    def fit(name):
        return tf_ssl.fit("data", "data", run_dir=name, image_size=16, format="onnx")

    shutil.copytree(colours, "data")
    write_colours(tmp_path / "more", 50, 30)
    for number, file in enumerate((tmp_path / "more").rglob("*.png")):
        shutil.copy(file, f"data/train/{number}.png")
    first = fit("first")
    assert "measured on held-out images" in first.verdict
    for file in list((tmp_path / "data" / "test" / CLASSES[0]).iterdir())[5:]:
        file.rename(file.parents[1] / CLASSES[1] / f"moved{file.name}")
    second = fit("second")
    assert second.verdict != first.verdict
    np.testing.assert_array_equal(*(each.predict("more").probabilities for each in (first, second)))


def test_features_in_bfloat16_give_a_float32_model_that_agrees(colours, monkeypatch):
    write_colours(Path("labelled"), 5, 20)
    found = []
    for precision in ("float32", "mixed_bfloat16"):
        monkeypatch.setattr(processor, "fastest_precision", lambda own=precision: own)
        model = tf_ssl.fit(colours, "labelled", run_dir=precision, image_size=16, format="none")
        assert json.loads(Path(precision, "config.json").read_text())["precision"] == precision
        assert {each.compute_dtype for each in all_layers(model.keras_model)} == {"float32"}
        found.append(model.predict(colours / "test").labels)
    assert np.mean(np.array(found[0]) == found[1]) > 0.9


def test_one_label_a_class_and_no_time_still_give_a_model_and_claim_nothing(colours, tmp_path):
    write_colours(tmp_path / "labelled", 1, 20)
    model = tf_ssl.fit(colours, "labelled", 0.01, "run", image_size=16, format="onnx", cache_gb=0)
    assert "no accuracy can be estimated" in model.verdict
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["unlabelled_images"] <= 32
    assert set(model.predict(colours / "test").labels) <= set(CLASSES)


def test_a_classifier_is_there_before_the_pool_and_a_stopped_run_goes_on(colours, monkeypatch):
    write_colours(Path("labelled"), 5, 20)
    settings = {"run_dir": "run", "image_size": 16, "format": "none"}
    with monkeypatch.context() as patch:
        patch.setattr(Embedder, "pool", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tf_ssl.fit(colours, "labelled", **settings)
    assert tf_ssl.load("run").evaluate(colours / "test")["score"] > 0.6
    assert "label propagation" in tf_ssl.fit(colours, "labelled", **settings).verdict
    assert len(list(Path("run/classifiers").iterdir())) == 1


def test_a_round_with_more_labels_loads_no_network_and_shows_its_gain(colours, monkeypatch):
    shutil.copytree(colours / "train", "photos")
    write_colours(Path("labelled"), 4, 20)
    Path("labelled/0 notes").mkdir()
    Path("labelled/0 notes/about.txt").write_text("no image, so no class")
    settings = {"run_dir": "run", "image_size": 16, "format": "none"}
    first = tf_ssl.fit("photos", "labelled", **settings).predict("photos").probabilities
    for name in CLASSES:
        shutil.copy(f"photos/{name}/1.png", f"labelled/{name}/new.png")
    with monkeypatch.context() as patch:
        patch.setattr(keras.saving, "load_model", None)
        second = tf_ssl.fit("photos", "labelled", minutes=3, **settings)
        answers = second.predict("photos")
    assert "The 3 new labels take the score from" in second.verdict
    assert (
        f'"classes": {htmlsafe_json_dumps(sorted(CLASSES))}' in Path("run/label.html").read_text()
    )
    earlier = tf_ssl.load("run", classifier=min(Path("run/classifiers").iterdir()).name)
    np.testing.assert_array_equal(earlier.predict("photos").probabilities, first)
    pixels = [np.asarray(Image.open(path).resize((16, 16))) for path in answers.paths[:9]]
    np.testing.assert_allclose(
        second.keras_model(np.array(pixels)), answers.probabilities[:9], atol=1e-3
    )


def test_the_audit_ranks_planted_mistakes_first_and_changes_nothing(colours, tmp_path):
    write_colours(Path("labelled"), 20, 20)
    for number, (old, new) in enumerate(zip(CLASSES, np.roll(CLASSES, 1), strict=True)):
        Path("labelled", old, "0.png").rename(Path("labelled", new, f"wrong{number}.png"))
    tf_ssl.fit(colours, "labelled", run_dir="run", image_size=16, format="none")
    before = sorted(Path("labelled").rglob("*"))
    assert audit.main(["--run_dir=run", "--output=audit.csv"]) == 0
    rows = list(csv.DictReader(Path("audit.csv").read_text("utf-8-sig").splitlines()))
    top = {Path(row["path"]).name: row["likely_label"].removeprefix("'") for row in rows[:3]}
    assert top == {f"wrong{number}.png": name for number, name in enumerate(CLASSES)}
    assert (len(rows), sorted(Path("labelled").rglob("*"))) == (60, before)
    assert (
        "wrong0.png" in Path("run/report.html").read_text().partition("Labels that look wrong")[2]
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_bare_folder_is_labelled_by_keyboard_and_then_gives_a_classifier(colours, tmp_path):
    def label(names):
        page.goto((tmp_path / "run" / "label.html").as_uri())
        for _ in range(count := page.locator("#strip figure").count()):
            page.keyboard.type(names[classes[page.inner_text("#path")]])
            page.keyboard.press("Enter")
        page.reload()
        assert page.inner_text("#count") == f"{count} of {count} labelled"
        with page.expect_download() as download:
            page.keyboard.press("Control+s")
        download.value.save_as(download.value.suggested_filename)
        assert auto.main(shlex.split(page.inner_text("pre"))[3:]) == 0
        return json.loads(Path("run/summary.json").read_text())["images_trained_on"]

    Path("photos").mkdir()
    classes, names = {}, dict(zip(CLASSES, ["</script><b>", "=1+1", 'a; "b"'], strict=True))
    for number, file in enumerate(sorted(colours.glob("train/*/[0-9]*.png"))):
        classes[str(shutil.copy(file, tmp_path / "photos" / f"{number}.png"))] = file.parent.name
    flags = ["--data=photos", "--run_dir=run", "--image_size=16", "--format=none", "--to_label=12"]
    assert auto.main(flags) == 0
    with sync_playwright() as driver:
        page, events = browser_page(driver)
        assert (label(names), label(names)) == (12, 24)
    assert [each for each in events if not str(each).startswith(("data:", "file:", "blob:"))] == []
    answers = tf_ssl.load("run").predict("photos")
    truth = [names[classes[str(tmp_path / path)]] for path in answers.paths]
    assert np.mean(np.array(answers.labels) == truth) > 0.9


def test_a_table_keeps_the_groups_of_its_subfolder_column(tmp_path):
    files = sorted(write_images(tmp_path / "far" / "away", 4).iterdir())
    rows = [
        f"{file},{'ab'[i % 2]},{folder}"
        for i, (file, folder) in enumerate(zip(files, ["a/p1", "b/p1", "p2", ""], strict=True))
    ]
    Path("labels.csv").write_text("\n".join(["path,label,subfolder", *rows]))
    source = sources.open_source("labels.csv")
    for each in (source, class_splits.pooled(source, {"train": "ab"})):
        images = decoded(each).splits["train"]
        assert [*Groups("auto", ["a", "b"]).names(images)] == ["p1", "p1", "p2", None]


def test_a_round_after_labels_of_one_group_states_no_gain(colours):
    write_colours(Path("first"), 2, 20)
    for name in CLASSES:
        shutil.copytree(f"first/{name}", f"labelled/{name}/patient0")
    settings = {"run_dir": "run", "image_size": 16, "format": "none"}
    tf_ssl.fit(colours, "labelled", **settings)
    for number, name in itertools.product((1, 2, 3), CLASSES):
        write_images(Path(f"labelled/{name}/patient{number}"), 2, 8, number + 9 * len(name))
    assert "new labels" not in tf_ssl.fit(colours, "labelled", **settings).verdict
