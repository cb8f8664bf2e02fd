import json
import shutil

import keras
import numpy as np
import pytest
from helpers import (
    CLASSES,
    Crash,
    CrashAt,
    assert_all_close,
    decoded,
    evaluated,
    largest_change,
    pixels,
    tiny_encoder,
    values,
    write_colours,
)
from PIL import Image
from scipy import special
from sklearn.preprocessing import normalize

import tf_ssl
from tf_ssl import evaluate, train
from tf_ssl.core.errors import UsageError
from tf_ssl.data import sampling, splits
from tf_ssl.data.groups import Groups
from tf_ssl.optimizers import WarmupDrops
from tf_ssl.tasks import imbalance

COUNTS = (256, 16, 1)
IMAGES, LABELS = pixels(24), np.array([0] * 17 + [1] * 5 + [2] * 2)


def new_model(kind, reweight_from, ldam=True):
    keras.utils.set_random_seed(0)
    model = kind(tiny_encoder(), 3, balance=tf_ssl.Balance(COUNTS, ldam, reweight_from), seed=0)
    model.compile(tf_ssl.SGD(0.003))
    return model


def test_the_ldam_vector():
    logits, targets = (
        30 * np.float32([[0.5, 0.4, 0], [0.1, 0.2, 0.6]]),
        np.eye(3, dtype="float32")[[0, 2]],
    )
    plain, weighted = (new_model(tf_ssl.Supervised, start) for start in (None, 0))
    np.testing.assert_allclose(
        plain.class_loss(logits, targets, True), [1.136875, 3.094923], atol=1e-5
    )
    np.testing.assert_allclose(plain.balance.weights, [0.011129, 0.175940, 2.812931], atol=1e-5)
    assert np.mean(weighted.class_loss(logits, targets, True)) == pytest.approx(3.087207, abs=1e-5)
    unchanged = -np.sum(targets * special.log_softmax(logits, axis=1), axis=1)
    np.testing.assert_allclose(weighted.class_loss(logits, targets, False), unchanged, atol=1e-5)


def test_sla_gives_joint_labels_the_margin_and_weight_of_their_class_and_the_kl_neither():
    model, labels = new_model(tf_ssl.SLA, 0), np.array([0, 2, 1, 0])
    turned = np.stack([np.rot90(IMAGES[:4], k, (1, 2)) for k in range(4)], axis=1)
    features = model.encoder(np.float32(turned.reshape(16, 8, 8, 3)), training=True).numpy()
    features = (features / np.linalg.norm(features, axis=1, keepdims=True)).reshape(4, 4, -1)
    joint = 30 * features @ normalize(model.joint_head.kernel, axis=0)
    own = 30 * features[:, 0] @ normalize(model.class_head.kernel, axis=0)
    margins, weights = np.array([0.125, 0.25, 0.5]), model.balance.weights[labels]

    def ldam(logits, label, y):
        return -special.log_softmax(logits - 30 * margins[y] * np.eye(len(logits))[label])[label]

    losses = [
        np.mean([ldam(joint[b, j], 4 * y + j, y) for j in range(4)]) + ldam(own[b], y, y)
        for b, y in enumerate(labels)
    ]
    teacher = special.softmax(np.einsum("bjij->bi", joint.reshape(4, 4, 3, 4)) / 4, axis=1)
    kl = special.rel_entr(teacher, special.softmax(own, axis=1)).sum(axis=1).mean()
    actual = model.objective(np.float32(IMAGES[:4]), model.targets(labels), training=True)[0]
    assert np.mean(actual) == pytest.approx(np.average(losses, weights=weights) + kl, rel=1e-5)


@pytest.mark.parametrize("kind", [tf_ssl.Supervised, tf_ssl.SLA])
def test_weights_begin_on_time_across_a_resume_and_on_two_replicas(kind, two_replicas, tmp_path):
    def fit(model, *callbacks):
        history = []
        record = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: history.append(values(model.weights))
        )
        model.fit(IMAGES, LABELS, 8, epochs=2, callbacks=[record, *callbacks], verbose=0)
        return history

    never, deferred = fit(new_model(kind, None)), fit(model := new_model(kind, 3))
    assert_all_close(deferred[0], never[0], atol=1e-6)
    assert largest_change(deferred[1], never[1]) > 1e-3
    with two_replicas.scope():
        first, second = new_model(kind, 3), new_model(kind, 3)
    with pytest.raises(Crash):
        fit(first, tf_ssl.Resume(tmp_path, seconds=0), CrashAt(4))
    assert_all_close(fit(second, tf_ssl.Resume(tmp_path))[-1], deferred[1], atol=1e-4)

    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").balance == model.balance
    assert "tf_ssl" not in model.classifier().to_json()
    np.testing.assert_allclose(model.classifier()(IMAGES), model(IMAGES), atol=1e-5)
    with pytest.raises(UsageError, match="reweight_from"):
        fit(new_model(kind, 4), tf_ssl.Resume(tmp_path))


def test_the_standard_long_tails_have_the_published_sizes():
    assert sampling.long_tail(5000, 10, 100).sum() == 12_406
    assert sampling.long_tail(500, 100, 100).sum() == 10_847


def test_each_drop_has_its_own_factor():
    schedule = WarmupDrops(0.1, [2, 4, 5], factors=(0.06, 0.2))
    assert [float(schedule(step)) for step in (1, 2, 4, 5)] == pytest.approx(
        [0.1, 0.006, 0.0012, 0.00024]
    )


def test_a_skewed_run_is_balanced_by_default_and_says_so(run, tiny, colours, capsys):
    done = run(tiny, "--method=supervised", f"--data={colours}", "--imbalance=16", "--steps=150")
    printed, classes = capsys.readouterr(), done.summary["classes"]
    assert [(each["name"], each["trained_on"], each["images"]) for each in classes] == [
        *zip(CLASSES, (40, 10, 2), (20, 20, 20), strict=True)
    ]
    assert done.config["balance"] != "none"
    assert all(f"--balance={done.config['balance']}" in text for text in printed)
    assert f"no say in choosing the model: {CLASSES[0]!r}" in printed.err
    assert min(each["recall"] for each in classes) > 0.5
    assert done.summary["after"]["balanced"] == pytest.approx(
        np.mean([c["recall"] for c in classes])
    )

    evaluate.main([f"--run_dir={done.folder}", f"--data={colours}", "--json"])
    recalls = [each["recall"] for each in json.loads(capsys.readouterr().out)["classes"]]
    assert recalls == [each["recall"] for each in classes]


def test_images_taken_back_for_the_tail_bring_no_copy_into_the_test(tmp_path):
    write_colours(tmp_path / "train", 20, 0, CLASSES)
    write_colours(tmp_path / "test", 5, 1, CLASSES)
    for file in (tmp_path / "train" / CLASSES[0]).iterdir():
        shutil.copy(file, tmp_path / "test" / CLASSES[0] / f"copy_{file.name}")
    data = decoded(tmp_path, 8)
    parts = splits.partition(data, 0.2, 0, Groups("none", ()), needs_validation=True)
    tailed = imbalance.long_tailed(parts, data.splits["train"], data.class_names, 4, 0)
    assert np.bincount(tailed.train.labels).tolist() == [20, 10, 5]
    assert (len(tailed.test), len(tailed.copies)) == (15, 20)
    uneven = parts.train[parts.train.labels > 0] + parts.train[:2]
    with pytest.raises(UsageError, match=r"16 images of .*, which has 2\."):
        imbalance.long_tailed(parts._replace(train=uneven), uneven, data.class_names, 4, 0)


def test_a_class_of_one_image_is_named_and_balanced_accuracy_counts_classes_alike(
    run, tiny, tmp_path, capsys
):
    for name, count in zip(CLASSES, (60, 10, 1), strict=True):
        write_colours(tmp_path, count, 0, [name])
    done = run(tiny, "--method=supervised", f"--data={tmp_path}", "--balance=none", "--steps=2")
    assert f"but are not scored: {CLASSES[2]!r}" in capsys.readouterr().err
    first, second, third = done.summary["classes"]
    assert (first["images"], second["images"], third["recall"]) == (6, 1, None)
    assert done.summary["after"]["balanced"] == pytest.approx(
        (first["recall"] + second["recall"]) / 2
    )


def test_the_start_of_the_weights_needs_deferred_weights(tmp_path):
    with pytest.raises(UsageError, match="only with --balance=drw"):
        train.main(["--method=sla", "--reweight_from=0.5", f"--run_dir={tmp_path}"])


@pytest.mark.parametrize("protocol", ["logistic", "linear", "finetune"])
def test_fitted_classifiers_keep_a_rare_class_that_they_would_give_up(protocol, byol_run, tmp_path):
    rng = np.random.default_rng(0)
    for split, counts in (("train", (240, 12)), ("test", (60, 60))):
        for label, count in enumerate(counts):  # brightness tells them apart, but not well
            (folder := tmp_path / "data" / split / str(label)).mkdir(parents=True)
            for i, image in enumerate(pixels(count, 8, count + label) // 4):
                level = np.uint8(np.clip(rng.normal(80 + 25 * label, 20), 0, 190))
                Image.fromarray(image + level).save(folder / f"{i}.png")
    flags = {"run_dir": [str(byol_run)], "data": str(tmp_path / "data"), "protocol": protocol}
    flags |= {"steps": 30, "learning_rates": (0.003,)} if protocol == "finetune" else {}
    usual, plain = (evaluated(**flags, **more) for more in ({}, {"balance": "none"}))
    assert (usual["metric"], plain["metric"]) == ("mean_per_class", "top1")
    assert usual["classes"][1]["recall"] > plain["classes"][1]["recall"] + 0.2
