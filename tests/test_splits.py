"""What is held out: by class, without copies of training images, and in whole groups."""

import itertools
import json
import shutil

import numpy as np
import pytest
from helpers import decoded, pixels, smooth_picture, write_images
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from tf_ssl import evaluate
from tf_ssl.core.errors import UsageError
from tf_ssl.data import leaks, splits
from tf_ssl.data.groups import Groups
from tf_ssl.data.listing import Source, Split


@pytest.mark.parametrize(
    ("copied", "text"), [(2, "3 test images"), (5, "5 copies of training images")]
)
def test_copies_of_training_images_do_not_pass_for_test_images(copied, text, tmp_path):
    write_images(tmp_path / "train" / "a", copied)
    write_images(tmp_path / "train" / "b", 2, seed=1)
    write_images(tmp_path / "test" / "a", 5)
    parts = splits.partition(decoded(tmp_path), 0.2, 0, Groups("none", ()))
    assert parts.describe_scored(len(parts.test)) == text


def test_holding_out_is_by_class_and_loses_nothing(tmp_path):
    for name, count in {"a": 20, "b": 2, "c": 1, "": 3}.items():
        write_images(tmp_path / name, count)
    images = decoded(tmp_path).splits["train"]
    for seed in range(5):
        kept, held = splits.hold_out(images, 0.2, seed)
        assert held.labels.tolist() == [0, 0, 0, 0, 1]
        assert sorted([*kept.rows, *held.rows]) == list(range(26))


def test_resized_and_recompressed_copies_are_found_and_look_alikes_are_not(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "test").mkdir()
    for seed in range(20):
        smooth_picture(96, 128, seed).save(tmp_path / "train" / f"{seed}.png")
    smooth_picture(96, 128, 0).save(tmp_path / "test" / "copy as.jpg", quality=60)
    smooth_picture(96, 128, 1).resize((64, 48)).save(tmp_path / "test" / "copy small.webp")
    scratched = smooth_picture(96, 128, 2)
    scratched.paste((255, 0, 255), (60, 40, 68, 52))
    scratched.save(tmp_path / "test" / "scratched.png")
    smooth_picture(96, 128, 99).save(tmp_path / "test" / "stranger.png")
    data = decoded(tmp_path, 32).splits
    assert leaks.has_copy_in(data["test"], data["train"]).tolist() == [True, True, False, False]


def write_patients(folder, patients, nested=False, seed=0):
    """Every third patient has images in both classes."""
    images = iter(pixels(1000, 8, seed))
    for patient in patients:
        for name in ("ill", "well") if patient % 3 == 0 else [("ill", "well")[patient % 2]]:
            place = folder / name / (f"p{patient}/scan" if nested else "")
            place.mkdir(parents=True, exist_ok=True)
            for i in range(1 + patient % 4):
                Image.fromarray(next(images)).save(place / f"p{patient}_{name}{i}.png")


def patients(images):
    return {name.rpartition("/")[2].partition("_")[0] for name in images.names}


def partition(folder, group_by, seed=0):
    data = decoded(folder, 8)
    return splits.partition(data, 0.25, seed, Groups(group_by, data.class_names))


@pytest.mark.parametrize("rule", ["auto", "folder", r"pattern:^(p\d+)_", "{}/who.csv:Patient ID"])
def test_groups_stay_on_one_side(rule, tmp_path):
    write_patients(tmp_path / "data", range(24), nested=":" not in rule)
    rows = (
        f"C:\\scans\\{p.parent.name}\\{p.name.upper()};{p.name.split('_')[0]}"
        for p in tmp_path.rglob("*.png")
    )
    text = "\r\n".join(["Study 7;", ";", "File Name; patient_id", *rows, ";", ""])
    (tmp_path / "who.csv").write_text(text, encoding="utf-8-sig")
    total = len(list(tmp_path.rglob("*.png")))
    for seed in range(8):
        parts = partition(tmp_path / "data", rule.replace("{}", str(tmp_path)), seed)
        assert not patients(parts.train) & patients(parts.validation)
        assert set(parts.train.labels) == set(parts.validation.labels) == {0, 1}
        assert len(parts.train) + len(parts.validation) == total
        assert 0.2 < len(parts.validation) / total < 0.3
    parts = partition(tmp_path / "data", "none")
    assert patients(parts.train) & patients(parts.validation)


def test_test_images_of_a_training_patient_are_not_scored(tmp_path):
    write_patients(tmp_path / "train", range(6), nested=True)
    write_patients(tmp_path / "val", range(7, 10), nested=True, seed=1)
    write_patients(tmp_path / "test", range(5, 8), nested=True, seed=2)
    parts = partition(tmp_path, "auto")
    assert (patients(parts.test), parts.related) == ({"p6", "p7"}, 2)
    assert patients(parts.validation) == {"p8", "p9"}


def test_rare_sets_of_labels_are_held_out_too(tmp_path):
    write_images(tmp_path, 60)
    tags = ["|".join(each) for each in itertools.combinations("abcdefghij", 3)]
    rows = (f"{i:03}.png,{tags[2 * i]}" for i in range(60))
    (tmp_path / "tags.csv").write_text("\n".join(["path,label", *rows]))
    assert len(partition(tmp_path / "tags.csv", "auto").validation) == 15


def test_a_folder_that_holds_all_the_labels_is_no_group_of_the_pool(tmp_path):
    write_images(tmp_path / "images", 40)
    write_images(tmp_path / "extra", 2, seed=1)
    rows = (f"images/{i:03}.png,{i % 2}" for i in range(16))
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    parts, pool = partition(tmp_path / "labels.csv", "auto"), decoded(tmp_path, 8).splits["train"]
    assert len(splits.apart_from(pool, parts.validation, parts.groups)) == 42 - 4


def test_groups_may_be_named_like_classes(tmp_path):
    for seed, (name, video) in enumerate(itertools.product("123", "1234")):
        write_images(tmp_path / name / video, 3, seed=seed)
    parts = partition(tmp_path, "auto")
    videos = [{name.split("/")[1] for name in each.names} for each in parts[:2]]
    assert [len(each) for each in videos] == [3, 1]


def test_a_row_for_one_file_gives_no_group_to_its_namesake(tmp_path):
    for seed, name in enumerate("ab"):
        write_images(tmp_path / "data" / name, 2, seed=seed)
    (tmp_path / "who.csv").write_text("path,patient\na/000.png,x\na/001.png,y\n")
    with pytest.raises(UsageError, match=r"no 'patient' for b/000\.png"):
        partition(tmp_path / "data", f"{tmp_path}/who.csv:patient")


@pytest.mark.parametrize("method", ["supervised", "byol"])
def test_a_later_run_holds_out_nothing_whose_label_was_taught(method, run, tiny, tmp_path):
    for seed, name in enumerate("ab"):
        write_images(tmp_path / name, 10, seed=seed)
    flags = [f"--data={tmp_path}", "--steps=1", "--held_out=0.5", "--evaluations=1"]
    first = run(tiny, "--method=supervised", *flags)
    second = run(f"--encoder={first.folder}", f"--method={method}", *flags, "--seed=1")
    taught = [np.load(each.folder / "trained_on.npy") for each in (first, second)]
    np.testing.assert_array_equal(*taught)
    with np.load(first.folder / "images.npz") as one, np.load(second.folder / "images.npz") as two:
        np.testing.assert_array_equal(one["trained_on"], two["trained_on"])


@pytest.mark.parametrize("subfolders", [["images"], ["day", "night"]])
def test_subfolders_that_both_splits_have_are_no_groups(subfolders, tmp_path):
    places = itertools.product(["train/a", "train/b", "test/a"], subfolders)
    for seed, (name, subfolder) in enumerate(places):
        write_images(tmp_path / name / subfolder, 8 // len(subfolders), seed=seed)
    write_images(tmp_path / "test" / "a", 1, seed=99)
    data = decoded(tmp_path)
    parts = splits.partition(data, 0.25, 0, Groups("auto", "ab"), needs_validation=True)
    assert (len(parts.train), len(parts.validation), len(parts.test)) == (12, 4, 9)


def test_the_pool_loses_the_patients_that_are_scored(run, tiny, tmp_path):
    write_patients(tmp_path / "pool", range(12))
    write_patients(tmp_path / "labeled" / "train", range(3), seed=1)
    write_patients(tmp_path / "labeled" / "test", [4, 5], seed=2)
    flags = [f"--data={tmp_path / 'pool'}", f"--labeled={tmp_path / 'labeled'}", "--steps=1"]
    summary = run(tiny, *flags, r"--group_by=pattern:p\d+").summary
    assert summary["images"] - summary["images_trained_on"] == 1 + 2


@pytest.mark.parametrize(
    ("rule", "table", "message"),
    [
        ("patient", b"", "must be auto"),
        ("folder", b"", "needs subfolders"),
        ("pattern:(", b"", "no valid regular expression"),
        ("pattern:^p1_", b"", "p0_ill0.png does not match"),
        ("pattern:png", b"", "one group"),
        ("who.csv:patient", b"path,age\n", "the column 'patient'"),
        ("who.csv:patient", b"path,patient\np1_well0.png,x\n", "no 'patient' for ill/p0_ill0"),
        ("who.csv:patient", b"path,patient\np0_ill0.png,x\np0_ill0.png,y", "more than one"),
        ("who.csv:patient", "path,patient\né".encode("cp1252"), "no 'patient' for"),
        ("absent.csv:patient", b"", "Cannot read"),
    ],
)
def test_an_unknown_group_is_refused(rule, table, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_patients(tmp_path / "data", range(6))
    (tmp_path / "who.csv").write_bytes(table)
    with pytest.raises(UsageError, match=message):
        partition(tmp_path / "data", rule)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 11)), min_size=4, max_size=40),
    st.floats(0.05, 0.9),
    st.integers(0, 99),
    st.sampled_from(["folder", "none"]),
)
def test_splits_are_disjoint_keep_groups_whole_and_lose_nothing(members, share, seed, rule):
    names = [f"{name}/p{group}/{i}" for i, (name, group) in enumerate(members)]
    images, classes = pixels(len(names)), [name for name, _ in members]
    split = Split("", "made", names, classes, images.__getitem__, lambda i: i)
    data = decoded(Source("made", {"train": split}), 8, cache_gb=0)
    try:
        parts = splits.partition(data, share, seed, Groups(rule, data.class_names))
    except UsageError:
        assume(False)
    assert sorted([*parts.train.rows, *parts.validation.rows]) == list(range(len(names)))
    assert set(parts.validation.labels) <= set(parts.train.labels)
    groups = [{name.split("/")[1] for name in each.names} for each in parts[:2]]
    assert rule == "none" or not groups[0] & groups[1]


def test_numbered_subfolders_on_both_sides_are_a_leak_and_no_kinds(tmp_path):
    for seed, split in enumerate(["train", "test"]):
        write_patients(tmp_path / split, range(6), nested=True, seed=seed)
    with pytest.raises(UsageError, match=r"Every image in test/ .*`group_by=none`"):
        partition(tmp_path, "auto")


def test_patients_are_kept_apart_below_the_split_folders_of_a_table(tmp_path):
    write_patients(tmp_path / "train", range(6), nested=True)
    write_patients(tmp_path / "test", range(5, 8), nested=True, seed=1)
    rows = (f"{path},{path.parts[-4]}" for path in tmp_path.rglob("*.png"))
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    assert patients(partition(tmp_path / "labels.csv", "auto").test) == {"p6", "p7"}


def test_a_run_is_not_scored_on_copies_alone(run, tiny, tmp_path):
    for split, (seed, name) in itertools.product(["train", "test"], enumerate("ab")):
        write_images(tmp_path / split / name, 4, seed=seed)
    with pytest.raises(UsageError, match="Every held-out image is a copy"):
        run(tiny, f"--data={tmp_path}", "--steps=1")


def test_every_score_of_a_classifier_leaves_out_the_same_leaks(run, tiny, tmp_path, capsys):
    def put(path, seed, **options):
        (path := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        smooth_picture(32, 32, seed).save(path, **options)

    def scored(data, *flags):
        capsys.readouterr()
        evaluate.main([f"--run_dir={done.folder}", f"--data={tmp_path / data}", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    for i in range(48):
        put(f"data/train/{'ab'[i % 2]}/p{i % 16}/{i}.png", i)
    for i in range(16):
        put(f"data/test/{'ab'[i % 2]}/p{i}/known patient.png", 100 + i)
        put(f"data/test/{'ab'[i % 2]}/p{20 + i % 2}/new {i}.png", 200 + i)
        put(f"data/val/{'ab'[i % 2]}/p{30 + i % 2}/{i}.png", 300 + i)
    put("data/test/a/p20/copy.jpg", 0, quality=95)
    done = run(tiny, "--method=supervised", f"--data={tmp_path / 'data'}", "--steps=9")
    assert done.summary["scored_on"] == "16 test images"

    shutil.copytree(tmp_path / "data/test", tmp_path / "later")
    put("later/b/p21/another copy.jpg", 1, quality=95)
    for result in (scored("data"), scored("data/test"), scored("later")):
        assert (result["images"], result["score"]) == (16, done.summary["after"]["accuracy"])
    assert scored("later", "--group_by=none")["images"] == 32
    shutil.copytree(tmp_path / "later", tmp_path / "other/test")
    for i in range(12):
        put(f"other/train/{'ab'[i % 2]}/p{40 + i}/{i}.png", 400 + i)
    assert scored("other", "--protocol=knn")["images"] == 16
    (tmp_path / "data").rename(tmp_path / "moved")
    assert scored("moved")["images"] == scored("moved/test")["images"] == 16
