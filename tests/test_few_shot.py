import csv
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import decoded, evaluated, pixels, tiny_encoder, write_images
from PIL import Image
from scipy import special

import tf_ssl
from tf_ssl import evaluate, export, predict, train
from tf_ssl.core.errors import UsageError
from tf_ssl.data import class_splits, sources
from tf_ssl.data.groups import Groups
from tf_ssl.data.listing import Source, Split
from tf_ssl.data.sampling import Episode, Episodes
from tf_ssl.evaluation.solvers import FewShotHead
from tf_ssl.networks import few_shot
from tf_ssl.tasks import new_classes

SMALL = ["--ways=2", "--shots=2", "--queries=2"]
TINTS = [(r, g, b) for r in (0, 120) for g in (0, 120) for b in (0, 120)]


def tinted(label, count, seed):
    return pixels(count, 8, 100 * seed + label) // 2 + np.uint8(TINTS[label])


def write_tints(folder, labels, count, seed=0):
    for label in labels:
        (folder / f"={label}").mkdir(parents=True, exist_ok=True)
        for i, image in enumerate(tinted(label, count, seed)):
            Image.fromarray(image).save(folder / f"={label}" / f"{i}.png")
    return folder


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    return write_tints(tmp_path_factory.mktemp("tints"), range(8), 8)


@pytest.fixture(scope="module")
def ridge_run(run, tiny, tints):
    flags = ["--method=metaoptnet", "--solver=ridge", "--transforms=rotation2", "--devices=cpu:2"]
    return run(
        tiny, f"--data={tints}", *flags, *SMALL, "--steps=20", "--evaluations=2", "--keep_best"
    )


def test_episodes_are_of_distinct_classes_and_keep_queries_apart_from_their_support():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(7).repeat([30, 30, 12, 9, 4, 3, 1]))
    groups = np.arange(len(labels)) % 3
    episodes = Episodes(0, labels, Episode(4, 3, 5), 64, groups)
    drawn = np.array([episodes.rows(step) for step in range(50)]).reshape(-1, 4, 8)
    assert set(labels[drawn].flat) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(episodes.rows(7), drawn[14:16].ravel())
    for episode in drawn:
        assert len(set(labels[episode].flat)) == 4
        for rows in episode:
            assert (labels[rows] == labels[rows[0]]).all()
            assert len({*rows[:3]}) == 3
            assert not {*rows[:3]} & {*rows[3:]}
            assert labels[rows[0]] > 1 or not {*groups[rows[:3]]} & {*groups[rows[3:]]}


@pytest.mark.parametrize("sizes", [(30, 3), (3, 30), (5, 1), (4, 4, 1), (2, 2, 2, 2)])
def test_queries_leave_the_supports_groups_wherever_a_group_can_be_spared(sizes):
    groups = np.arange(len(sizes)).repeat(sizes)
    episodes = Episodes(0, np.zeros_like(groups), Episode(1, 5, 4), 9, groups)
    for rows in map(episodes.rows, range(40)):
        assert len({*rows[:5]}) == 5
        assert {*groups[rows[:5]]}.isdisjoint(groups[rows[5:]])


def test_classes_that_must_be_scored_within_their_groups_are_named(tmp_path, caplog):
    for name, sizes in {"wide": (3, 1), "narrow": (2, 2)}.items():
        for i, size in enumerate(sizes):
            write_images(tmp_path / name / f"{name}{i}", size)
    data = decoded(tmp_path, 8)
    groups = Groups("auto", data.class_names)
    new_classes.report_groups(data.splits["train"], groups, data.class_names, shots=3)
    assert caplog.text.strip().endswith("flatters them: 'narrow'")


def listed(**splits):
    def split(name, classes):
        names = [f"{each}/{name}.png" for each in classes]
        return Split(f"root/{name}/", name, names, classes, names.__getitem__, lambda i: 0)

    return Source("data", {name: split(name, [*classes]) for name, classes in splits.items()})


def classes_of(source):
    return {name: set(split.class_names) for name, split in source.splits.items()}


@pytest.mark.parametrize(
    ("scheme", "sizes"),
    [("cifar_fs", (64, 16, 20)), ("fc100", (60, 20, 20)), ("auto", (64, 16, 20))],
)
def test_class_splits_of_cifar_100_are_disjoint_and_pool_all_images(scheme, sizes, real_data):
    names = json.loads((real_data / "cifar100" / "labels.json").read_text())["classes"]
    shared = class_splits.shared_out(
        listed(train=names, test=names), scheme, Episode(5, 0, 1), seed=0
    )
    assert tuple(map(len, classes_of(shared).values())) == sizes
    assert set().union(*classes_of(shared).values()) == set(names)
    for split in shared.splits.values():
        assert split.size == 2 * len(set(split.class_names))
        assert all(split.names[i].endswith(split.fetch(i)) for i in range(split.size))
        assert split.root == "root/"


def test_folders_with_classes_of_their_own_are_kept_and_too_few_classes_are_refused():
    own = listed(train="abc", val="de", test="fg")
    assert classes_of(class_splits.shared_out(own, "auto", Episode(2, 0, 1), 0)) == classes_of(own)
    assert list(
        class_splits.shared_out(listed(train="abcde"), "auto", Episode(2, 0, 1), 0).splits
    ) == [
        "train",
        "val",
    ]
    with pytest.raises(UsageError, match="lower `ways` to 2"):
        class_splits.shared_out(listed(train="abcde"), "auto", Episode(3, 0, 1), 0)
    with pytest.raises(UsageError, match="needs CIFAR-100"):
        class_splits.shared_out(own, "fc100", Episode(2, 0, 1), 0)


def test_only_classes_large_enough_are_held_out_and_test_wins_a_class_that_val_has_too():
    for seed in range(10):
        shared = class_splits.shared_out(
            listed(train="aabbccddefg"), "auto", Episode(2, 1, 1), seed
        )
        assert classes_of(shared)["val"] < set("abcd")
    shared = class_splits.shared_out(
        listed(train="ab", val="cd", test="cd"), "auto", Episode(2, 1, 1), 0
    )
    assert classes_of(shared) == {"train": {"a", "b"}, "test": {"c", "d"}}


def test_an_added_class_moves_no_training_class_into_the_scored_ones():
    for seed in range(10):
        before, after = (
            classes_of(class_splits.shared_out(listed(train=names), "auto", Episode(3, 0, 1), seed))
            for names in ("bcdefghijklmn", "abcdefghijklmn")
        )
        assert before["train"] <= after["train"]


def test_the_loss_is_the_cross_entropy_of_the_queries_joint_labels():
    encoder = keras.Sequential(
        [keras.Input((2, 2, 3)), keras.layers.Rescaling(1 / 128), keras.layers.Flatten()]
    )
    model = tf_ssl.ProtoNet(encoder, 3, 2, 1, transforms="rotation2", label_smoothing=0.1)
    model.scale.assign(2)
    images = pixels(9, 2)
    features = np.stack([images, images[:, ::-1, ::-1]], 1).reshape(3, 3, 2, 12) / 128
    means, queries = features[:, :2].mean(axis=1).reshape(6, 12), features[:, 2].reshape(6, 12)
    logs = special.log_softmax(-2 * np.mean((queries[:, None] - means) ** 2, axis=-1), axis=1)
    expected = -np.sum(logs * np.where(np.eye(6), 0.9, 0.1 / 5), axis=1).mean()
    np.testing.assert_allclose(model.objective(np.float32(images), False)[0], expected, atol=1e-5)


def test_fit_validates_on_episodes_and_gives_a_stock_classifier_of_new_classes(tmp_path):
    def arrays(labels, count, seed):
        images = np.concatenate([tinted(label, count, seed) for label in labels])
        return images, np.arange(len(labels)).repeat(count)

    model = tf_ssl.MetaOptNet(tiny_encoder(), 2, 2, 2, solver="ridge", transforms="rotation2")
    model.compile("adam")
    new = arrays([1, 4, 6], 6, 0)
    history = model.fit(
        *arrays([0, 2, 3, 7], 8, 0), epochs=25, validation_data=new, verbose=0
    ).history
    assert history["val_accuracy"][-1] > 0.9
    model.classifier(*new).save(tmp_path / "new.keras")
    images, labels = arrays([1, 4, 6], 10, 1)
    loaded = keras.saving.load_model(tmp_path / "new.keras")
    assert np.mean(loaded.predict(images, verbose=0).argmax(axis=1) == labels) > 0.9
    with pytest.raises(ValueError, match="multiple of an episode's 8"):
        model.fit(*new, batch_size=12)
    with pytest.raises(ValueError, match="not a dataset"):
        model.fit(tf.data.Dataset.from_tensor_slices(new))


def test_the_networks_have_the_published_sizes():
    for network, width, count in (
        (tf_ssl.conv4(84), 1600, 112_832),
        (tf_ssl.resnet12(32), 2560, 12_424_320),
    ):
        assert network.output_shape == (None, width)
        assert sum(np.prod(each.shape) for each in network.trainable_weights) == count


def test_drop_blocks_blanks_whole_squares_in_training_alone():
    maps, ones = keras.Input((10, 10, 8)), np.ones((200, 10, 10, 8), np.float32)
    model = keras.Model(maps, few_shot.drop_blocks(maps, 0.1, 5))
    np.testing.assert_array_equal(model(ones), ones)
    dropped = model(ones, training=True).numpy()
    assert dropped.mean() == pytest.approx(1, abs=1e-3)
    assert np.mean(dropped == 0) == pytest.approx(0.1, abs=0.02)
    assert np.unique(np.sum(dropped == 0, axis=(1, 2)))[:2].tolist() == [0, 25]


def test_a_run_is_scored_on_classes_that_it_never_saw(ridge_run):
    assert ridge_run.summary["scored_on"].endswith("2-way 2-shot episodes of 2 test classes")
    assert ridge_run.summary["images_trained_on"] == 4 * 8
    assert ridge_run.summary["after"]["accuracy"] > 0.9
    assert (ridge_run.config["batch_size"], ridge_run.config["initial_scale"]) == (8, 20)


def test_classes_that_the_start_was_taught_are_never_scored_as_new(run, tiny, tmp_path, capsys):
    old = write_tints(tmp_path / "old", [0, 1], 30)
    start = run(tiny, "--method=supervised", f"--data={old}", "--steps=1", "--evaluations=1")
    write_tints(data := tmp_path / "new" / "train", [2, 3], 5)
    write_tints(data.with_name("test"), [0, 4], 30)
    flags = "--method=protonet", f"--encoder={start.folder}", f"--data={data.parent}", *SMALL
    with pytest.raises(UsageError, match="was trained on 1 of the 2 test classes"):
        train.main([*flags, f"--run_dir={tmp_path / 'run'}"])
    write_tints(data.with_name("test"), [5], 9)
    assert (
        run(*flags, "--steps=1", "--evaluations=1").summary["scored_on"].endswith("2 test classes")
    )
    said = capsys.readouterr().err
    assert "trained on them: '=0'" in said
    assert "Too small for 15 queries, so some repeat: '=5'" in said


@pytest.mark.parametrize(("copies", "is_known"), [(1, False), (8, True)])
def test_a_misfiled_copy_does_not_make_a_class_known(
    copies, is_known, ridge_run, tints, tmp_path, capsys
):
    data = write_tints(tmp_path / "data", [0, 1], 50, seed=5)
    for label in (0, 1):
        (data / f"={label}").rename(data / f"new{label}")
    for folder in tints.iterdir():  # four of these classes were trained on
        for file in sorted(folder.iterdir())[:copies]:
            shutil.copy(file, data / "new0" / f"{folder.name}_{file.name}")
    run = shutil.copytree(ridge_run.folder, tmp_path / "run")
    evaluate.main([f"--run_dir={run}", f"--data={data}", *SMALL, "--episodes=5", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["copies_of_training_images"] == 4 * copies
    assert result["classes_known_to_the_run"] == ["new0"] * is_known


def test_the_protocol_leaves_out_taught_images_and_names_small_classes(
    ridge_run, tints, tmp_path, capsys
):
    data = shutil.copytree(tints, tmp_path / "data")
    (data / "rare").mkdir()
    Image.fromarray(pixels(1)[0]).save(data / "rare" / "only.png")
    folder = shutil.copytree(ridge_run.folder, tmp_path / "run")
    evaluate.main([f"--run_dir={folder}", f"--data={data}", "--ways=3", "--episodes=30", "--json"])
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert (len(result["classes_used"]), result["copies_of_training_images"]) == (4, 32)
    assert len(result["classes_known_to_the_run"]) == 2
    assert "rare" in result["classes_left_out"]
    assert "'rare'" in printed.err
    assert 0.6 < result["interval"][0] <= result["score"] <= result["interval"][1]
    assert "30 3-way 5-shot episodes of 4 classes" in (folder / "report.html").read_text()


def test_the_protocol_on_a_byol_run_is_5_way_5_shot_and_at_chance_on_noise(byol_run, tmp_path):
    for label in range(6):
        (tmp_path / "noise" / str(label)).mkdir(parents=True)
        for i, image in enumerate(pixels(60, 8, 50 + label)):
            Image.fromarray(image).save(tmp_path / "noise" / str(label) / f"{i}.png")
    flags = {"run_dir": [str(byol_run)], "data": str(tmp_path / "noise"), "protocol": "fewshot"}
    result = evaluated(**flags)
    assert result["settings"] == {
        "ways": 5,
        "shots": 5,
        "queries": 15,
        "episodes": 1000,
        "solver": "cosine",
    }
    assert result["score"] == pytest.approx(0.2, abs=0.03)
    assert np.diff(result["interval"])[0] == pytest.approx(2 * 1.96 * 0.047 / 1000**0.5, rel=0.3)


@pytest.mark.parametrize("kind", ["episodes", "byol"])
def test_support_classifies_new_classes_and_ships(
    kind, ridge_run, byol_run, tmp_path, monkeypatch, capsys
):
    folder = ridge_run.folder if kind == "episodes" else byol_run
    support = write_tints(write_tints(tmp_path / "support", [1, 2], 1), [4], 3)
    images, before = write_tints(tmp_path / "new", [1, 2, 4], 4, seed=1), sorted(folder.rglob("*"))
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = [f"--run_dir={folder}", f"--support=~/{support.name}"]
    predict.main([*flags, f"--data={images}", f"--output={tmp_path / 'p.csv'}"])
    rows = list(csv.DictReader((tmp_path / "p.csv").open(encoding="utf-8-sig")))
    assert len(rows) == 12
    if kind == "byol":  # ridge favours the class with more examples, as it should
        assert all(row["label"] == "'" + row["path"].split("/")[-2] for row in rows)

    export.main([*flags, f"--output={tmp_path / 'shipped'}"])
    assert "against Keras on 5 images" in capsys.readouterr().out
    files = tf.constant([tf.io.read_file(row["path"]).numpy() for row in rows])
    shipped = tf.saved_model.load(tmp_path / "shipped").signatures["from_bytes"](files)
    assert ["'" + each.decode() for each in shipped["label"].numpy()] == [
        row["label"] for row in rows
    ]
    expected = [float(row["probability"]) for row in rows]
    np.testing.assert_allclose(np.max(shipped["probabilities"], axis=1), expected, atol=1e-4)
    assert sorted(folder.rglob("*")) == before


def test_a_support_set_past_the_solvers_limit_is_refused():
    with pytest.raises(UsageError, match="up to 457 examples"):
        FewShotHead("svm", ["0", "90", "180", "270"]).check_size(500, 5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--held_out=0.3"], "does not use --held_out"),
        (["--ways=5"], "need 10 classes"),
        (["--ways=2", "--shots=8"], "at least 9 images"),
        ([*SMALL, "--batch_size=12"], "multiple of 8"),
    ],
)
def test_mistakes_are_named(flags, message, tiny, tints, tmp_path):
    with pytest.raises(UsageError, match=message):
        train.main(["--method=protonet", tiny, f"--data={tints}", f"--run_dir={tmp_path}", *flags])


def test_subfolders_stay_groups_when_splits_are_pooled(tmp_path):
    for split in ("train", "test"):
        write_tints(tmp_path / split, [0, 1], 2, seed=len(split))
    shutil.copytree(tmp_path / "train" / "=0", tmp_path / "test" / "=1" / "patient")
    pooled = class_splits.pooled(sources.open_source(str(tmp_path)), {"train": ["=0", "=1"]})
    data = decoded(pooled, 8)
    groups = Groups("auto", data.class_names).of(images := data.splits["train"])
    assert [group >= 0 for group in groups] == ["patient" in name for name in images.names]
