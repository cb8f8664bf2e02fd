import json
import shutil
from pathlib import Path

import numpy as np
import png
import pytest
import tensorflow_datasets as tfds
from helpers import decoded
from PIL import Image, ImageFilter
from pycocotools import mask as coco_mask
from scenes import HEIGHT, NAMES, WIDTH, coco_json, put, scene, voc_xml, write_scenes

from tf_ssl.core.errors import UsageError
from tf_ssl.data import sources
from tf_ssl.data.annotations import reading
from tf_ssl.data.annotations.kind import IGNORED
from tf_ssl.data.annotations.settings import AnnotationSettings
from tf_ssl.runs import request
from tf_ssl.runs.config import config_of
from tf_ssl.workflows.train import make_task

TASKS = ("segmentation", "depth", "detection")
# What stores an upright picture so that this orientation shows it upright again.
STORING = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
STORING |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def read(folder, task, **values):
    config = config_of(values | {"method": task})
    source = reading.open_source(str(folder), task, config)
    return reading.annotate(decoded(source, cache_gb=0), task, config)


def truths(data, split="train"):
    images = data.splits[split]
    stems = (name.rpartition("/")[2].partition(".")[0] for name in images.names)
    return {
        int(stem): images.examples.truth(row) for stem, row in zip(stems, images.rows, strict=True)
    }


def assert_are_the_scenes(data, task, split, seeds):
    found = truths(data, split)
    assert sorted(found) == list(seeds)
    for seed, truth in found.items():
        _, mask, depth, boxes = scene(seed)
        expected = {"segmentation": mask, "depth": depth / 1000, "detection": boxes}[task]
        np.testing.assert_allclose(
            truth[:, :5] if task == "detection" else truth, expected, 1e-6, 1e-4
        )


def reasons(data):
    return {each["path"].rpartition("/")[2]: each["reason"] for each in data.skipped}


@pytest.fixture
def folder(tmp_path):
    return write_scenes(tmp_path / "data", range(8))


@pytest.mark.parametrize("task", TASKS)
def test_splits_are_found_above_or_below_the_kinds_of_files(task, tmp_path):
    for split, seeds in (("train", range(3)), ("valid", range(3, 5))):
        for kind in write_scenes(tmp_path / "above" / split, seeds).iterdir():
            shutil.copytree(kind, tmp_path / "below" / kind.name / split)
    for layout in ("above", "below"):
        data = read(tmp_path / layout, task)
        assert_are_the_scenes(data, task, "train", range(3))
        assert_are_the_scenes(data, task, "val", range(3, 5))
        unlabelled = decoded(tmp_path / layout, 8)
        assert (len(unlabelled.splits["train"]), unlabelled.class_names) == (3, [])


def test_other_names_of_splits_and_a_test_list_alone_keep_test_images_out(tmp_path):
    write_scenes(tmp_path / "a" / "training_set", range(3))
    write_scenes(tmp_path / "a" / "test_set", [3])
    listed = put(write_scenes(tmp_path / "b", range(4)) / "ImageSets/Main/test.txt", "3.png")
    for root in "ab":
        assert_are_the_scenes(read(tmp_path / root, "depth"), "depth", "train", range(3))
    listed.write_text("3", "utf-16")
    assert_are_the_scenes(read(tmp_path / "b", "depth"), "depth", "train", range(3))
    listed.write_text("three")
    with pytest.raises(UsageError, match=r"test\.txt names none"):
        read(tmp_path / "b", "depth")


def names_for_pretraining(folder):
    train = sources.open_source(str(folder)).splits["train"]
    assert not any(train.class_names)
    return sorted(name.rpartition("/")[2] for name in train.names)


@pytest.mark.parametrize(
    ("train", "test", "case"),
    [
        ("unzipped/train", "unzipped/test", str.lower),
        ("training_set", "test_set", str.lower),
        ("Train", "Test", str.title),
        ("train/train", "test/test", str.lower),
    ],
)
def test_pretraining_sees_no_mask_and_no_test_image(train, test, case, tmp_path):
    for split, seeds in ((train, range(2)), (test, [2])):
        for kind in list(write_scenes(tmp_path / split, seeds).iterdir()):
            kind.rename(kind.with_name(case(kind.name)))
    assert names_for_pretraining(tmp_path) == ["0.png", "1.png"]


def test_annotations_beside_the_training_classes_change_nothing(tmp_path):
    write_scenes(tmp_path / "test_masks", [0])
    for i, name in enumerate(("cat", "dog")):
        put(tmp_path / "train" / name / "a.png", scene(i)[0])
    assert sources.open_source(str(tmp_path)).splits["train"].class_names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"instances_val.json": [3]}, 3),
        ({"annotations/instances_val.json": range(4)}, 4),
        ({"annotations/eval_log.json": None}, 4),
    ],
)
def test_json_files_hold_images_out_of_pretraining_but_never_stop_it(files, count, tmp_path):
    for seed in range(4):
        put(tmp_path / "images" / f"{seed}.png", scene(seed)[0])
    for name, seeds in files.items():
        put(tmp_path / name, coco_json(seeds) if seeds else "{}\n{}")
    assert len(names_for_pretraining(tmp_path)) == count


def parts_of(folder, task, split_seed=0, group_by="auto"):
    values = {"method": task, "group_by": group_by, "split_seed": split_seed, "keep_best": False}
    values |= {"data": folder, "encoder": "resnet8", "image_size": WIDTH, "cache_gb": 0}
    return make_task(request.make(values | {"run_dir": folder / "unused"})).splits


def test_sequences_are_held_out_whole_but_folders_of_classes_are_not(tmp_path):
    for seed in range(24):
        write_scenes(tmp_path / "videos" / "all" / f"take{seed % 6}", [seed])
        image, *_, boxes = scene(seed)
        put(path := tmp_path / "pets" / f"kind{seed % 2}" / f"{seed}.png", image)
        put(path.with_suffix(".xml"), voc_xml([box for box in boxes if box[4] == seed % 2]))
    held = parts_of(tmp_path / "videos", "depth").validation
    assert (len(held), len({name.split("/")[1] for name in held.names})) == (4, 1)
    assert len(parts_of(tmp_path / "pets", "detection").train) == 22


@pytest.mark.parametrize("seed", range(4))
def test_numbered_sequences_stay_whole_and_a_rare_class_stays_in_training(seed, tmp_path):
    for i in range(12):
        image, mask, *_ = scene(i)
        mask[0, 0] = 3 * (i % 3 == 0)
        put(tmp_path / "images" / str(i % 3) / f"{i}.png", image)
        put(tmp_path / "masks" / str(i % 3) / f"{i}.png", mask)
    held = parts_of(tmp_path, "segmentation", seed).validation
    assert [name.split("/")[1] for name in held.names] in (["1"] * 4, ["2"] * 4)


def test_groups_hold_even_where_most_have_a_class_of_their_own(tmp_path):
    for i, part in enumerate(["train/v3", "train/v4", "train/v0", "test/v3", "test/v1"] * 2):
        image, mask, *_ = scene(i)
        mask[0, 0] = int(part[-1])
        put(tmp_path / part.replace("/", "/images/") / f"{i}.png", image)
        put(tmp_path / part.replace("/", "/masks/") / f"{i}.png", mask)
    parts = parts_of(tmp_path, "segmentation")
    assert (len(parts.test), parts.related) == (2, 2)
    for seed in range(3):
        held = parts_of(tmp_path / "train", "segmentation", seed, "folder").validation
        assert {name.split("/")[1] for name in held.names} == {"v0"}


def test_blank_masks_of_a_test_split_add_no_class(tmp_path):
    for split, seed in (("train", 0), ("train", 1), ("test", 2)):
        write_scenes(tmp_path / split, [seed])
        put(tmp_path / split / "masks" / f"{seed}.png", (scene(seed)[1] + 1) * (split == "train"))
    data = read(tmp_path, "segmentation")
    assert (data.class_names, list(data.splits)) == (["1", "2", "3"], ["train"])


def test_a_split_without_boxes_is_never_the_score(tmp_path):
    for split, seeds in {"train": range(3), "val": [3], "test": [4]}.items():
        write_scenes(tmp_path / split, seeds)
    put(tmp_path / "test" / "annotations" / "4.xml", voc_xml([]))
    data = read(tmp_path, "detection")
    assert (list(data.splits), "1 of test" in data.notes[-1]) == (["train", "val"], True)
    (held,) = parts_of(tmp_path / "train", "detection").validation.names
    put(
        tmp_path / "train" / held.replace("images", "annotations").replace("png", "xml"),
        voc_xml([]),
    )
    with pytest.raises(UsageError, match="No held-out image has a box"):
        parts_of(tmp_path / "train", "detection")


def test_an_image_never_takes_the_annotation_of_another(folder):
    for kind, suffix in (("images", "png"), ("annotations", "xml")):
        shutil.copy(folder / kind / f"1.{suffix}", folder / kind / f"0_mask.{suffix}")
    (folder / "annotations" / "0.xml").unlink()
    (folder / "masks" / "2.png").rename(folder / "masks" / "2_mask.png")
    assert list(reasons(read(folder, "detection"))) == ["0.png"]
    assert list(reasons(read(folder, "segmentation"))) == ["0_mask.png"]


def test_a_frame_that_differs_in_a_small_object_is_no_copy(tmp_path):
    write_scenes(tmp_path / "train", range(3))
    write_scenes(tmp_path / "test", range(2))
    image, mask, *_ = scene(0)
    image[0, 0], mask[0, 0] = 0, 1
    put(tmp_path / "test" / "images" / "0.png", image)
    put(tmp_path / "test" / "masks" / "0.png", mask)
    assert list(parts_of(tmp_path, "segmentation").test.names) == ["test/images/0.png"]


@pytest.mark.parametrize("task", ["segmentation", "detection"])
@pytest.mark.parametrize("words", ["train val test", "Train Validation Test"])
def test_pascal_voc_follows_its_lists(task, words, tmp_path):
    voc = write_scenes(tmp_path / "VOCdevkit" / "VOC2007", range(6))
    for old, new in {
        "images": "JPEGImages",
        "masks": "SegmentationClass",
        "depth": "SegmentationObject",
    }.items():
        (voc / old).rename(voc / new)
    lists = voc / "ImageSets" / ("Main" if task == "detection" else "Segmentation")
    texts = "\ufeff0\r\n1\r\n", "2\n", "3 \n4\nlost\n\n"
    for name, text in zip(words.split(), texts, strict=True):
        put(lists / f"{name}.txt", text)
    put(lists / "cat_train.txt", "5 -1\n")
    data = read(tmp_path, task)
    for split, seeds in {"train": [0, 1], "val": [2], "test": [3, 4]}.items():
        assert_are_the_scenes(data, task, split, seeds)
    assert list(reasons(data)) == ["lost"]
    assert sorted(truths(read(voc, task, trainval=True))) == [0, 1, 2]
    assert (
        names_for_pretraining(tmp_path) == names_for_pretraining(voc.parent) == ["0.png", "1.png"]
    )


@pytest.mark.parametrize(
    "names",
    [
        ("{}2017", "annotations/instances_{}2017.json"),
        ("{}", "{}/_annotations.coco.json"),
        ("{}", "{}/test_tubes.json"),
    ],
)
def test_coco_files_are_read_with_their_splits(names, tmp_path):
    for split, seeds in (("train", range(3)), ("val", range(2, 5))):
        for seed in seeds:
            put(tmp_path / names[0].format(split) / f"{seed}.png", scene(seed)[0])
        put(tmp_path / names[1].format(split), coco_json(seeds, prefix="C:\\photos\\"))
    put(tmp_path / "about.json", "[1]")
    put(tmp_path / "about.xml", "<a/>")
    data = read(tmp_path, "detection")
    assert data.class_names == NAMES
    assert_are_the_scenes(data, "detection", "train", range(3))
    assert_are_the_scenes(data, "detection", "val", range(2, 5))


@pytest.mark.parametrize("below", ["", "train"])
def test_the_name_of_a_coco_file_holds_its_images_out_of_pretraining_too(below, tmp_path):
    for seed in range(5):
        put(tmp_path / below / "images" / f"{seed}.png", scene(seed)[0])
    for split, seeds in (("train", [0, 1]), ("val", [2, 3])):
        put(tmp_path / below / "annotations" / f"instances_{split}.json", coco_json(seeds))
    data = read(tmp_path, "detection")
    assert_are_the_scenes(data, "detection", "train", [0, 1])
    assert_are_the_scenes(data, "detection", "val", [2, 3])
    assert names_for_pretraining(tmp_path) == ["0.png", "1.png", "4.png"]


def test_a_coco_file_takes_the_images_beside_it_and_none_of_another_split(tmp_path):
    for part, seeds in {"train/a": [0, 1], "train/ab": [1, 2], "test": [3]}.items():
        for seed in seeds:
            put(tmp_path / part / "images" / f"{seed}.png", scene(seed)[0])
        put(tmp_path / part / "annotations" / "instances.json", coco_json({*seeds, 3}))
    data = read(tmp_path, "detection")
    names = [name.replace("/images/", "") for name in data.splits["train"].names]
    assert names == ["train/a0.png", "train/a1.png", "train/ab1.png", "train/ab2.png"]
    assert list(reasons(data)) == ["3.png"]


def test_coco_crowds_strays_and_paths_that_lead_outside(folder):
    shutil.rmtree(folder / "annotations")
    outside = put(folder.parent / "outside.png", scene(9)[0])
    content = json.loads(coco_json(range(8)))
    content["images"][6]["file_name"], content["images"][7]["file_name"] = (
        "../outside.png",
        str(outside),
    )
    content["annotations"][0]["iscrowd"], content["annotations"][2]["category_id"] = 1, 99
    put(folder / "boxes.json", json.dumps(content))
    data = read(folder, "detection")
    assert sorted(truths(data)) == list(range(6))
    assert "without a class" in reasons(data)["boxes.json: 1.png"]
    assert data.splits["train"].on_canvas(WIDTH).targets(np.array([0]))[0, 0, 4] == IGNORED
    put(folder / "boxes.json", json.dumps(content)[:-5])
    with pytest.raises(UsageError, match=r"boxes\.json"):
        read(folder, "detection")


@pytest.mark.parametrize(
    "form", ["palette", "palette of 2 bits", "gray of 2 bits", "16 bits", "RGB", "tiff"]
)
def test_a_mask_has_the_same_classes_however_it_is_saved(form, folder):
    mask, path = scene(0)[1], folder / "masks" / "0.png"
    image = Image.fromarray(mask)
    if form.startswith("palette"):
        image.putpalette([200, 0, 0, 0, 0, 0, 9, 99, 9])
        put(path, image, bits=2 if "2" in form else 8, transparency=0)
    elif form == "gray of 2 bits":
        png.from_array(mask.tolist(), "L;2").save(path)
    elif form == "tiff":
        put(path.rename(path.with_suffix(".tif")), image)
    else:
        put(path, image.convert("RGB") if form == "RGB" else mask.astype(np.uint16))
    assert_are_the_scenes(read(folder, "segmentation"), "segmentation", "train", range(8))


def test_unusable_masks_and_depth_maps_are_named(folder):
    for kind in ("masks", "depth"):
        (folder / kind / "0.png").unlink()
        put(folder / kind / "1.png", np.ones((HEIGHT, 40), np.uint16))
    put(folder / "masks" / "2.png", scene(2)[0])
    put((folder / "masks" / "3.png").rename(folder / "masks" / "3.jpg"), scene(3)[1])
    put(folder / "depth" / "2.png", np.uint16([[0, 65535] * (WIDTH // 2)] * HEIGHT))
    put(folder / "depth" / "3.png", scene(3)[1])
    for task, own in (("segmentation", ["colours", "JPEG"]), ("depth", ["no pixel", "8 bits"])):
        data = read(folder, task)
        assert_are_the_scenes(data, task, "train", range(4, 8))
        for reason, part in zip(
            reasons(data).values(), ["no annotation", "40 x 32", *own], strict=True
        ):
            assert part in reason
    for seed in (4, 5):
        (folder / "masks" / f"{seed}.png").unlink()
    with pytest.raises(UsageError, match=r"6 of the 8 train images .*0\.png"):
        read(folder, "segmentation")


def test_a_label_out_of_range_is_refused_by_path_unless_it_is_ignored(folder):
    mask = scene(5)[1]
    mask[0, 0] = 40
    put(folder / "masks" / "5.png", mask)
    for values in ({}, {"classes": "3"}, {"classes": "sky,red,green"}):
        with pytest.raises(UsageError, match=r"masks/5\.png holds the label 40"):
            read(folder, "segmentation", **values)
    with_void = shutil.copytree(folder, folder.with_name("with_void"))
    put(with_void / "masks" / "0.png", np.uint8([255, 1, 2])[scene(0)[1]])
    with pytest.raises(UsageError, match=r"masks/5\.png holds the label 40"):
        read(with_void, "segmentation")
    data = read(folder, "segmentation", ignore_label=40, classes="sky, red, green")
    assert (data.class_names, truths(data)[5][0, 0]) == (["sky", "red", "green"], -1)


@pytest.mark.parametrize("shades", [(0, 255, 255), (0, 128, 255)])
def test_white_is_a_class_in_binary_masks_and_needs_a_word_among_shades(shades, folder):
    for seed in range(8):
        put(folder / "masks" / f"{seed}.png", np.uint8(shades)[scene(seed)[1]])
    values = [*dict.fromkeys(shades)]
    names = ["sky", "road", "car"][: len(values)]
    for given in ({}, {"classes": ",".join(names)}):
        if len(values) > 2:
            with pytest.raises(UsageError, match="`ignore_label=-1`"):
                read(folder, "segmentation", **given)
        data = read(folder, "segmentation", **given, **{"ignore_label": -1} if values[2:] else {})
        assert data.splits["train"].examples.kind.settled == {"ignore_label": -1}
        assert data.class_names == (names if given else [*map(str, values)])
        np.testing.assert_array_equal(truths(data)[0], scene(0)[1].clip(max=len(values) - 1))


@pytest.mark.parametrize("values", [{}, {"ignore_label": -1}, {"ignore_label": 255}])
def test_masks_with_soft_edges_are_refused(values, folder):
    for seed in range(8):
        mask = Image.fromarray(np.uint8(255 * (scene(seed)[1] > 0)))
        put(folder / "masks" / f"{seed}.png", mask.filter(ImageFilter.GaussianBlur(2)))
    with pytest.raises(UsageError, match=r"\.png holds \d+ values, as a mask with soft edges"):
        read(folder, "segmentation", **values)


def test_one_class_beside_the_ignored_label_is_refused_whatever_the_names(folder):
    for seed in range(8):
        put(folder / "masks" / f"{seed}.png", np.uint8(255 * (scene(seed)[1] > 0)))
    with pytest.raises(UsageError, match="needs two classes"):
        read(folder, "segmentation", ignore_label=255, classes="sky,road")


def test_stray_boxes_are_listed_and_their_images_kept(folder):
    strays = [(9, 9, 10, 10, 0), (20, 5, 8, 9, 1), (60, 0, 70, 9, 1)]  # a click, inverted, outside
    put(folder / "annotations" / "0.xml", voc_xml(scene(0)[3] + strays))
    put(folder / "annotations" / "1.xml", voc_xml([]))
    put(folder / "annotations" / "2.xml", voc_xml([(-4, 3, 60, 9, 0)], size=(0, 0)))
    put(folder / "annotations" / "3.xml", voc_xml(scene(3)[3], size=(96, 64)))
    data = read(folder, "detection")
    found = truths(data)
    assert (len(found[0]), len(found[1]), found[2][0, :4].tolist()) == (2, 0, [0, 3, WIDTH, 9])
    assert list(reasons(data)) == ["0.xml", "3.xml"]
    assert (reasons(data)["0.xml"].count("box"), 3 in found) == (3, False)


@pytest.mark.parametrize("entity", ['"aaaa"', 'SYSTEM "secret.txt"'])
def test_entities_are_never_expanded(entity, folder, monkeypatch):
    monkeypatch.chdir(put(folder / "annotations" / "secret.txt", "secret").parent)
    text = voc_xml(scene(0)[3]).replace(NAMES[1], "&e;")
    put(folder / "annotations" / "0.xml", f"<!DOCTYPE annotation [<!ENTITY e {entity}>]>{text}")
    data = read(folder, "detection")
    assert (data.class_names, "entities" in reasons(data)["0.xml"]) == (NAMES, True)


@pytest.mark.parametrize("frame", ["upright", "stored", "own EXIF"])
def test_annotations_stay_aligned_under_every_orientation(frame, folder):
    for seed, (orientation, storing) in enumerate(STORING.items()):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image, mask, depth = (
            Image.fromarray(x).transpose(Image.Transpose[storing]) for x in scene(seed)[:3]
        )
        put(folder / "images" / f"{seed}.png", image, exif=exif)
        if frame != "upright":
            options = {"exif": exif} if frame == "own EXIF" else {}
            put(folder / "masks" / f"{seed}.png", mask, **options)
            put(folder / "depth" / f"{seed}.png", depth, **options)
            places = {row[4]: np.nonzero(np.array(mask) == row[4] + 1) for row in scene(seed)[3]}
            boxes = [
                (x.min(), y.min(), x.max() + 1, y.max() + 1, c) for c, (y, x) in places.items()
            ]
            put(folder / "annotations" / f"{seed}.xml", voc_xml(boxes, mask.size))
    for task in TASKS:
        data = read(folder, task)
        assert_are_the_scenes(data, task, "train", range(8))
    assert f"for the {frame.replace('own EXIF', 'stored')} image" in data.notes[-1]
    shown = data.splits["train"].on_canvas(WIDTH).windows(np.arange(8), np.zeros(8))
    np.testing.assert_array_equal(shown, [scene(seed)[0] for seed in range(8)])


def test_images_of_other_shapes_share_a_canvas_whose_rest_does_not_count(folder):
    for kind, content in zip(("images", "masks"), scene(0), strict=False):
        put(folder / kind / "0.png", content.swapaxes(0, 1).repeat(2, 0).repeat(2, 1))
    masks = read(folder, "segmentation").splits["train"].on_canvas(WIDTH).targets(np.arange(2))
    np.testing.assert_array_equal(masks[0, :, :HEIGHT], scene(0)[1].T)
    np.testing.assert_array_equal(masks[1, :HEIGHT], scene(1)[1])
    assert {*masks[0, :, HEIGHT:].flat, *masks[1, HEIGHT:].flat} == {-1}


def yolo_lines(seed, as_polygons):
    for left, top, right, bottom, label in scene(seed)[3]:
        box = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        points = (left, top, right, top, right, bottom, left, bottom) if as_polygons else box
        yield " ".join(map(str, [label, *(np.reshape(points, (-1, 2)) / (WIDTH, HEIGHT)).flat]))


@pytest.mark.parametrize(
    ("place", "about"),
    [
        ("{kind}/{split}", "train: images/train\nval: images/val\nnames: {0: a, 1: no}"),
        ("{split}/{kind}", "train: ../train/images\nval: ../val/images\nnames: ['a', 'no']"),
        ("{kind}", "train: one.txt\nval: /old/two.txt\nnames: [a, no]"),
        ("{split}", None),
    ],
)
@pytest.mark.parametrize("as_polygons", [False, True])
def test_yolo_labels_are_read_with_their_splits(place, about, as_polygons, tmp_path):
    root = tmp_path / "set"
    for seed, split in enumerate(["train"] * 3 + ["val"] * 2):
        put(root / place.format(kind="images", split=split) / f"{seed}.png", scene(seed)[0])
        lines = "\r\n".join(yolo_lines(seed, as_polygons))
        put(root / place.format(kind="labels", split=split) / f"{seed}.txt", lines)
    put(root / "one.txt", "\n".join(f"./images/{seed}.png" for seed in range(3)))
    put(root / "two.txt", "/old/images/3.png\n/old/images/4.png")
    put(*((root / "data.yaml", about) if about else (root / "train/classes.txt", "a\nno\n")))
    for source in (root, shutil.make_archive(root, "zip", root)):
        for task in ["detection", *["segmentation"] * as_polygons]:
            data = read(source, task)
            assert data.class_names[-2:] == ["a", "no"]
            assert_are_the_scenes(data, task, "train", range(3))
            assert_are_the_scenes(data, task, "val", [3, 4])
    assert len(decoded(root).splits["train"]) == 3


def test_yolo_needs_no_file_for_an_empty_image_and_names_a_wrong_one(tmp_path):
    for seed in range(4):
        put(tmp_path / "images" / f"{seed}.png", scene(seed)[0])
    for seed, text in enumerate(["0 .5 .5 .2 .2", "0 24 16 8 8", "cat .5 .5 .2 .2"]):
        put(tmp_path / "labels" / f"{seed}.txt", text)
    data = read(tmp_path, "detection")
    assert {seed: len(truth) for seed, truth in truths(data).items()} == {0: 1, 3: 0}
    assert list(reasons(data)) == ["1.txt", "2.txt"]


def test_coco_polygons_and_run_lengths_are_masks(tmp_path):
    content = json.loads(coco_json(range(4)))
    for each in content["annotations"]:
        x, y, width, height = each["bbox"]
        each["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    code = coco_mask.encode(np.asfortranarray(scene(0)[1] == scene(0)[3][0][4] + 1))
    content["annotations"][0]["segmentation"] = code | {"counts": code["counts"].decode()}
    put(tmp_path / "annotations.json", json.dumps(content))
    for seed in range(4):
        put(tmp_path / f"{seed}.png", scene(seed)[0])
    data = read(tmp_path, "segmentation")
    assert data.class_names == ["background", *NAMES]
    assert_are_the_scenes(data, "segmentation", "train", range(4))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labelmap.txt", "# label:color_rgb\nback:0,0,0::\nleaf 2:250,50,83::\nsky:9,9,200::"),
        ("class_dict.csv", "name,r,g,b\nback,0,0,0\nleaf 2,250,50,83\nsky,9,9,200\nVoid,1,1,1"),
        ("label_colors.txt", "0 0 0\tback\n250 50 83\tleaf 2\n9 9 200\t\tsky"),
    ],
)
def test_masks_in_colours_follow_a_label_map(name, text, folder):
    colours = np.uint8([[0, 0, 0], [250, 50, 83], [9, 9, 200]])
    for seed in range(8):
        put(folder / "masks" / f"{seed}.png", colours[scene(seed)[1]] + np.uint8(3 * (seed == 7)))
    put(folder / name, text)
    data = read(folder, "segmentation")
    assert data.class_names == ["back", "leaf 2", "sky"]
    assert_are_the_scenes(data, "segmentation", "train", range(7))
    assert "the colour (3, 3, 3)" in reasons(data)["7.png"]


@pytest.mark.parametrize(
    ("photo", "mask", "others"),
    [
        ("{}.png", "{}_mask.png", []),
        ("{}.png", "{}.mask.png", ["{}_overlay.png"]),
        ("image_{}.png", "mask_{}.png", []),
        ("image/{}.png", "label/{}.png", []),
        ("photos/{}.png", "ground_truth/{}_gt.png", []),
        ("train_images/{}.png", "train_masks/{}.png", []),
        ("train/{}.png", "trainannot/{}.png", []),
        ("c{c}/images/{}.png", "c{c}/masks/{}.png", []),
        ("c{c}/scan ({}).png", "c{c}/scan ({})_mask_1.png", []),
        (
            "JPEGImages/{}.png",
            "SegmentationClass/{}.png",
            ["SegmentationClassVisualization/{}.png"],
        ),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png", ["Visualization/{}.png"]),
    ],
)
def test_annotations_are_never_taken_for_photos(photo, mask, others, tmp_path):
    for seed in range(4):
        for name, content in ((photo, 0), (mask, 1), *((each, 0) for each in others)):
            put(tmp_path / name.format(seed, c=seed % 2), scene(seed)[content])
    photos = sorted(f"{tmp_path}/{photo.format(seed, c=seed % 2)}" for seed in range(4))
    data = decoded(tmp_path)
    assert (sorted(data.splits["train"].paths), data.skipped) == (photos, [])
    assert data.class_names == (["c0", "c1"] if "{c}" in photo else [])
    assert len(sources.open_images(str(tmp_path)).splits["all"].names) == 4
    images = read(tmp_path, "segmentation").splits["train"]
    for path, row in zip(images.paths, images.rows, strict=True):
        seed = int(path.rstrip(").png")[-1])
        np.testing.assert_array_equal(images.examples.truth(row), scene(seed)[1])
    assert len(images) == 4


@pytest.mark.parametrize(
    "classes", ["mask no_mask", "with_mask without_mask", "face face_mask", "bottle label"]
)
def test_classes_that_sound_like_annotations_stay_classes(classes, tmp_path):
    for number, name in enumerate(classes.split()):
        for seed in range(3):
            put(tmp_path / name / f"{seed}.png", scene(3 * number + seed)[0])
    data = decoded(tmp_path)
    assert (data.class_names, len(data.splits["train"])) == (classes.split(), 6)


class Rooms(tfds.core.GeneratorBasedBuilder):
    """Has the features of nyu_depth_v2."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        depth = tfds.features.Tensor(shape=(HEIGHT, WIDTH), dtype=np.float16)
        features = {"image": tfds.features.Image(shape=(HEIGHT, WIDTH, 3)), "depth": depth}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(3), "validation": self._generate_examples(1)}

    def _generate_examples(self, count):
        for i in range(count):
            yield i, {"image": scene(i)[0], "depth": np.float16(scene(i)[2] / 1000)}


@pytest.mark.usefixtures("tfds_home")
def test_depth_is_read_from_tfds():
    Rooms().download_and_prepare()
    assert_are_the_scenes(read("tfds:rooms", "depth"), "depth", "val", [0])
    with pytest.raises(UsageError, match="only depth"):
        read("tfds:rooms", "detection")


def test_bccd_has_two_stray_boxes(real_data):
    data = read(real_data / "bccd", "detection")
    assert {name: len(each) for name, each in data.splits.items()} == {
        "train": 205,
        "val": 87,
        "test": 72,
    }
    assert sorted(reasons(data)) == ["BloodImage_00338.xml", "BloodImage_00343.xml"]


def test_train_aug_adds_the_masks_of_sbd_and_no_held_out_image(tmp_path):
    image, mask, *_ = scene(0)
    for name in "abcd":
        put(tmp_path / "JPEGImages" / f"{name}.jpg", image)
        put(tmp_path / "SegmentationClassAug" / f"{name}.png", mask)
    for name, split in {"a": "train", "b": "val"}.items():
        put(tmp_path / "SegmentationClass" / f"{name}.png", mask)
        put(tmp_path / "ImageSets" / "Segmentation" / f"{split}.txt", name)
    source = reading.open_source(str(tmp_path), "segmentation", AnnotationSettings(train_aug=True))
    stems = {k: [Path(name).stem for name in each.names] for k, each in source.splits.items()}
    assert stems == {"train": ["a", "c", "d"], "val": ["b"]}
