"""`auto` on frozen networks, with tiny ones in place of the hub's; and label propagation."""

import json
import shutil

import keras
import numpy as np
import pytest
from helpers import CLASSES, decoded, evaluated, write_colours, write_images
from transformers_format import write_dinov2

import tf_ssl
from tf_ssl import auto, train
from tf_ssl.analysis.propagation import FeatureSpace
from tf_ssl.data.groups import Groups
from tf_ssl.data.spec import CacheSettings
from tf_ssl.evaluation.feature_cache import FeatureCache
from tf_ssl.networks import catalog
from tf_ssl.networks.published import hub
from tf_ssl.workflows.auto import heads


@pytest.fixture(autouse=True)
def _tiny_networks(tmp_path, monkeypatch):
    def load(name):
        keras.utils.set_random_seed(0)
        return (
            real(f"hf:{tmp_path / 'vit'}") if name == catalog.DINOV2 else tf_ssl.resnet("resnet8")
        )

    real = hub.load
    write_dinov2(tmp_path / "vit")
    monkeypatch.setattr(hub, "load", load)
    monkeypatch.chdir(tmp_path)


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
    assert all(text in page for text in ("Expected top-1", "tf_ssl.auto --data", "class token"))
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
    write_images(tmp_path / "labelled" / CLASSES[1] / "more", 1)
    with pytest.raises(tf_ssl.UsageError, match="its data has changed"):
        auto.main(flags)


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


def test_one_label_a_class_and_no_time_still_give_a_model_and_claim_nothing(colours, tmp_path):
    write_colours(tmp_path / "labelled", 1, 20)
    model = tf_ssl.fit(colours, "labelled", 0.01, "run", image_size=16, format="onnx", cache_gb=0)
    assert "no accuracy can be estimated" in model.verdict
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["unlabelled_images"] <= 32
    assert set(model.predict(colours / "test").labels) <= set(CLASSES)
