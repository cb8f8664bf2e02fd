"""Shifts, Cutout, CutMix and AutoAugment, against Pillow and tensorflow-addons."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import pixels
from PIL import Image, ImageEnhance, ImageOps

import tf_ssl
from tf_ssl.augment import autoaugment, patches

ADDONS = np.load(Path(__file__).parent / "reference" / "addons.npz")
IMAGE = ADDONS["image"]
BATCH = tf.constant(IMAGE[None], tf.float32)
GRAY = (128, 128, 128)


def operate(images, names, levels):
    indices = np.float32([autoaugment.OPERATIONS.index(name) for name in names])
    return autoaugment.operate(tf.constant(np.float32(images)), indices, np.float32(levels)).numpy()


def with_pillow(array, name, level):
    image, r = Image.fromarray(array), level / 9

    def move(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=GRAY)

    if name in ("color", "contrast", "sharpness", "brightness"):
        return getattr(ImageEnhance, name.title())(image).enhance(1 + 0.1 * level)
    return {
        "none": lambda: image,
        "shear_y": lambda: move(1, 0, 0, 0.3 * r, 1, 0),
        "translate_x": lambda: move(1, 0, 0.453 * r * image.width, 0, 1, 0),
        "translate_y": lambda: move(1, 0, 0, 0, 1, 0.453 * r * image.height),
        "rotate": lambda: image.rotate(30 * r, fillcolor=GRAY),
        "invert": lambda: ImageOps.invert(image),
        "posterize": lambda: ImageOps.posterize(image, round(8 - 4 * abs(r))),
        "solarize": lambda: ImageOps.solarize(image, 256 * (1 - abs(r))),
        "autocontrast": lambda: ImageOps.autocontrast(image),
        "equalize": lambda: ImageOps.equalize(image),
    }[name]()


@pytest.mark.parametrize("image", [IMAGE, IMAGE // 9 + 70, np.full_like(IMAGE, 77)])
def test_every_operation_matches_pillow_in_one_mixed_batch(image):
    cases = [(name, level) for name in autoaugment.OPERATIONS for level in (-8, -2, 0, 5, 7)]
    results = operate([image] * len(cases), *zip(*cases, strict=True))
    for (name, level), result in zip(cases, results, strict=True):
        wrong = np.abs(result - with_pillow(image, name, level)) > 1
        # Pillow's fixed-point coordinates can fall on the other side of a pixel's edge.
        assert wrong.mean() <= (0.01 if name in ("rotate", "shear_y") else 0), (name, level)


def test_operations_match_tensorflow_addons():
    names = ["equalize", "sharpness", "sharpness", "rotate"]
    equalized, soft, sharp, rotated = operate([IMAGE] * 4, names, [0, -9, 9, 6])
    np.testing.assert_array_equal(equalized, ADDONS["equalize"])
    np.testing.assert_allclose(soft, ADDONS["sharpness 0.1"], atol=2)
    np.testing.assert_allclose(sharp, ADDONS["sharpness 1.9"], atol=2)
    np.testing.assert_array_equal(rotated, ADDONS["rotate"])
    # addons measures from the first pixel's centre, and moves the image rather than the window.
    for name, matrix in (
        ("shear_y", [1, 0, 0, 0.27, 1, -0.135]),
        ("translate", [1, 0, -5, 0, 1, 3]),
    ):
        np.testing.assert_array_equal(
            patches.affine(BATCH, np.float32([matrix]), 128.0)[0], ADDONS[name]
        )


@pytest.mark.parametrize("name", [name for name in ADDONS if name.startswith("cutout")])
def test_cutout_matches_tensorflow_addons(name):
    draws = (np.float32([name.split()[1:]]) + 0.5) / np.float32(IMAGE.shape[:2])
    np.testing.assert_array_equal(patches.cutout(BATCH, draws, 8, 99.0)[0], ADDONS[name])


def test_the_policy_runs_each_rows_steps_in_order_by_their_chances():
    draws = np.random.default_rng(0).random((200, 5), np.float32)
    results = autoaugment.autoaugment(tf.repeat(BATCH, 200, axis=0), draws).numpy()
    expected = np.repeat(IMAGE[None], 200, axis=0)
    for turn in (0, 1):
        steps = [autoaugment.POLICY[int(25 * row[0])][turn] for row in draws]
        names, chances, levels = map(np.array, zip(*steps, strict=True))
        names = np.where(draws[:, 1 + turn] < chances, names, "none")
        expected = operate(expected, names, np.where(draws[:, 3 + turn] < 0.5, -levels, levels))
    np.testing.assert_array_equal(results, expected)


def test_the_default_is_a_crop_of_the_padded_image_and_a_flip():
    image = pixels(1, 6)[0]
    results = np.round(tf_ssl.Augment(6, padding=2, seed=0)(np.repeat(image[None], 1000, axis=0)))
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)])
    crops = [padded[y : y + 6, x : x + 6] for y in range(5) for x in range(5)]
    expected = {version.tobytes() for crop in crops for version in (crop, crop[:, ::-1])}
    assert {result.tobytes() for result in np.uint8(results)} == expected


def test_cutmix_targets_follow_the_pixels():
    shades = np.arange(6, dtype=np.float32)
    images, rng, shares = (
        tf.ones((6, 16, 16, 3)) * shades[:, None, None, None],
        np.random.default_rng(0),
        [],
    )
    for _ in range(200):
        mixed, targets = patches.cutmix(images, tf.eye(6), rng.random(10, np.float32), 0.5)
        by_area = (mixed.numpy()[..., None] == shades).mean(axis=(1, 2, 3))
        np.testing.assert_allclose(targets, by_area, atol=1e-6)
        shares.append(1 - np.diag(by_area).min())
    assert np.mean(np.array(shares) > 0) == pytest.approx(0.5, abs=0.1)
    assert max(shares) > 0.6


@pytest.mark.parametrize("channels", [1, 3])
def test_everything_together_compiles_with_xla(channels):
    layer = tf_ssl.Augment(8, autoaugment=True, cutout=4)
    images = pixels(32, 8, channels=channels)
    draws = np.random.default_rng(0).random((32, layer.draws_per_image), np.float32)
    compiled = tf.function(lambda: layer(images, draws), jit_compile=True)()
    assert np.mean(np.abs(compiled - layer(images, draws)) > 2) < 0.02
