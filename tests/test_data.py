import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import decoded, difference, pixels, smooth_picture, write_images
from PIL import Image

import tf_ssl
from tf_ssl.core.errors import UsageError
from tf_ssl.data import batching, sources, splits
from tf_ssl.data.decoders import in_graph
from tf_ssl.data.groups import Groups


@pytest.mark.parametrize("size", [(16, 16), (9, 9), (37, 50), (61, 40), (20, 300)])
def test_training_and_export_see_the_same_centre(size, tmp_path):
    picture = smooth_picture(*size)
    for name in "ab":
        picture.save(tmp_path / f"{name}.png")
    exported = in_graph.centre(np.asarray(picture)[None], (16, 16))[0]
    assert difference(decoded(tmp_path).splits["train"].centres()[0], exported).mean() < 0.6
    assert (
        difference(tf_ssl.View(16)(np.asarray(picture)[None], training=False), exported).mean()
        < 0.6
    )


def test_training_windows_reach_both_ends_of_a_wide_image(tmp_path):
    Image.fromarray(np.tile(np.arange(24, dtype=np.uint8), (16, 1))).save(tmp_path / "wide.png")
    windows = (
        decoded(tmp_path).splits["train"].windows(np.zeros(200, int), np.linspace(0, 0.999, 200))
    )
    assert set(windows[:, 0, 0, 0]) == set(range(9))


def test_bad_files_are_listed_and_labels_stay_aligned(tmp_path):
    for shade, name in enumerate(["ant", "bée [1]", "猫"]):
        (tmp_path / name / "deeper").mkdir(parents=True)
        for i in range(50):
            Image.new("L", (9, 7), shade).save(tmp_path / name / "deeper" / f"{i}.png")
    write_images(tmp_path / "__MACOSX", 1)
    (tmp_path / "ant" / ".DS_Store").write_text("clutter")
    (tmp_path / "ant" / "loop").symlink_to(tmp_path)
    (tmp_path / "ant" / "self.png").symlink_to("self.png")
    write_images(tmp_path / "ant" / ".ipynb_checkpoints", 1)
    write_images(tmp_path / ".ipynb_checkpoints", 1)
    (tmp_path / "ant" / "._0.png").write_text("resource fork")
    (tmp_path / "ant" / "gone.png").symlink_to(tmp_path / "nowhere")
    (tmp_path / "ant" / "empty.jpg").touch()
    smooth_picture(64, 64).save(cut := tmp_path / "ant" / "cut.png")
    cut.write_bytes(cut.read_bytes()[:500])
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "list.txt").write_text("no image")

    data = decoded(tmp_path)

    assert data.class_names == ["ant", "bée [1]", "猫"]
    images = data.splits["train"]
    assert len(images) == 150
    np.testing.assert_array_equal(images.centres()[:, 0, 0, 0], images.labels)
    names = ["ant/cut.png", "ant/empty.jpg", "ant/gone.png", "ant/self.png", "notes/list.txt"]
    assert [each["path"] for each in data.skipped] == [str(tmp_path / name) for name in names]
    assert all(each["reason"] for each in data.skipped)


def test_a_large_share_of_failures_stops_but_annotations_do_not(tmp_path):
    write_images(tmp_path, 10)
    for i in range(30):
        (tmp_path / f"{i}.xml").write_text("<annotation/>")
    assert len(decoded(tmp_path).skipped) == 30
    for i in range(6):
        (tmp_path / f"pointer{i}.JPG").write_text("version 1 of a large-file pointer")
    with pytest.raises(UsageError, match=r"6 of the 16 images .* pointer0\.JPG: not an image"):
        decoded(tmp_path)


@pytest.mark.parametrize("wrapper", ["", "archive/data"])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("Training", "Testing"),
        ("training_set", "test_set"),
        ("seg_train2", "seg_test2"),
        ("train/train", "test/test"),
    ],
)
def test_splits_are_kept_apart_and_classes_match_by_name(wrapper, train, test, tmp_path):
    folders = (f"{train}/a", f"{train}/b", f"{train}/c", f"{test}/c", f"{test}/z")
    for seed, folder in enumerate(folders):
        write_images(tmp_path / wrapper / folder, 2, seed=seed)
    (tmp_path / "README.txt").write_text("about")
    data = decoded(tmp_path)
    parts = splits.partition(data, 0.2, 0, Groups("none", ()))
    assert parts.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert all(f"/{train}/" in path for path in parts.train.paths)
    assert parts.test.labels.tolist() == [2, 2]
    assert data.unknown_classes == ["z"]


@pytest.mark.parametrize(
    "folders",
    [
        ["images", "test"],
        ["test/a"],
        ["train", "val", "valid"],
        ["a/train", "a/test", "b"],
        ["train/train", "train/val"],
        ["train", "test1"],
    ],
)
def test_an_unclear_layout_is_refused(folders, tmp_path):
    for folder in folders:
        write_images(tmp_path / folder, 2)
    with pytest.raises(UsageError, match="unclear which images may be trained on"):
        decoded(tmp_path)


@pytest.mark.parametrize("names", [["bus", "car", "train"], ["bullet_train", "test_tube"]])
def test_classes_that_sound_like_splits_stay_classes(names, tmp_path):
    for name in names:
        write_images(tmp_path / name, 2)
    assert decoded(tmp_path).class_names == names


def test_batches_depend_on_seed_and_step_alone():
    def batches(seed, first_step, count, rows=slice(None)):
        dataset = batching.Batches(np.add, 11, None, 3).dataset(seed, first_step, rows)
        return np.array([batch[0] for batch in dataset.take(count)])

    whole = batches(0, 0, 9)
    np.testing.assert_array_equal(batches(0, 4, 5), whole[4:])
    np.testing.assert_array_equal(batches(0, 0, 9, slice(1, 3)), whole[:, 1:])
    assert not np.array_equal(batches(1, 0, 9), whole)
    epochs = whole.astype(int).reshape(3, 9)
    assert [len(set(epoch)) for epoch in epochs] == [9, 9, 9]
    assert len({tuple(epoch) for epoch in epochs}) == 3


class Shades(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        label = tfds.features.ClassLabel(names=["light", "dark"])
        image = tfds.features.Image(shape=(None, None, 1))
        features = tfds.features.FeaturesDict({"image": image, "label": label})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, manager):
        return {"train": self._generate_examples(8), "test": self._generate_examples(4)}

    def _generate_examples(self, count):
        for i, image in enumerate(pixels(count, (9, 12), seed=count, channels=1)):
            yield i, {"image": image // 8 + np.uint8(200 * (1 - i % 2)), "label": i % 2}


class Unreachable(Shades):
    def _split_generators(self, manager):
        with socket.socket() as closed:  # holds a local port on which nothing listens
            closed.bind(("127.0.0.1", 0))
            manager.download(f"http://127.0.0.1:{closed.getsockname()[1]}/images.zip")


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_tfds_sets_are_read_with_their_splits_and_names(cache_gb, tfds_home):
    Shades().download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=3))
    data = decoded("tfds:shades", 8, cache_gb=cache_gb)
    assert data.splits["train"].store.streamed == (0 if cache_gb else 8)
    assert {name: len(images) for name, images in data.splits.items()} == {"train": 8, "test": 4}
    images = data.splits["train"]
    names = np.where(images.centres().mean(axis=(1, 2, 3)) > 128, "light", "dark")
    assert [data.class_names[label] for label in images.labels] == list(names)


def test_the_command_trains_on_tfds_with_two_replicas(tfds_home, tiny):
    Shades().download_and_prepare()
    flags = ["--data=tfds:shades", "--method=supervised", "--devices=cpu:2", "--steps=1", tiny]
    command = [sys.executable, "-m", "tf_ssl.train", *flags]
    done = subprocess.run(command, cwd=tfds_home, capture_output=True, text=True)
    assert "Scores on 4 test images" in done.stdout, done.stderr
    assert len(list(tfds_home.glob("runs/supervised-shades-*/saved_model"))) == 1


@pytest.mark.usefixtures("tfds_home")
@pytest.mark.parametrize(
    ("name", "message"), [("unreachable", "Max retries.*TFDS_DATA_DIR"), ("nonesuch", "has no")]
)
def test_a_tfds_set_that_cannot_be_had_is_a_usage_error(name, message):
    with pytest.raises(UsageError, match=message):
        sources.open_source(f"tfds:{name}")


def test_class_folders_have_one_spelling_but_letters_keep_their_case(tmp_path):
    folders = (
        "train/cat|train/cat |train/café|train/1|train/a|train/A|test/Cat|test/cafe\u0301|test/1.0"
    )
    for seed, folder in enumerate(folders.split("|")):
        write_images(tmp_path / folder, 1, seed=seed)
    data = decoded(tmp_path)
    assert data.class_names == ["1", "A", "a", "café", "cat"]
    assert sorted(data.splits["test"].labels) == [0, 3, 4]


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_a_zip_archive_reads_as_its_folder_does(cache_gb, tmp_path):
    for seed, folder in enumerate(
        ["train/bée", "train/猫", "train/猫/more", "test/猫", "__MACOSX"]
    ):
        write_images(tmp_path / "pets" / folder, 3, seed=seed)
    (tmp_path / "pets" / "labels.csv").write_text("path,label\nbée/000.png,x\nmore/000.png,y")
    archive = shutil.make_archive(tmp_path / "pets", "zip", tmp_path, "pets")
    for inner, folder in (("", "pets"), ("/pets/test", "pets/test"), ("/pets/labels.csv",) * 2):
        ours, plain = decoded(archive + inner, cache_gb=cache_gb), decoded(f"{tmp_path}/{folder}")
        assert (ours.class_names, ours.skipped) == (plain.class_names, [])
        for name, images in plain.splits.items():
            assert list(ours.splits[name].names) == list(images.names)
            np.testing.assert_array_equal(ours.splits[name].centres(), images.centres())
    Path(archive).write_bytes(Path(archive).read_bytes()[:-40])
    with pytest.raises(UsageError, match="no whole zip archive"):
        decoded(archive)
