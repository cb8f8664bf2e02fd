import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_all_close, largest_change, values
from scenes import HEIGHT, NAMES, WIDTH, scene, strided_encoder
from scipy.special import log_softmax

import tf_ssl
from tf_ssl.augment.windows import Windows
from tf_ssl.data.annotations.kind import IGNORED, NO_CLASS
from tf_ssl.methods.dense import boxes
from tf_ssl.methods.dense.depth import Depth
from tf_ssl.methods.dense.detection import Detection
from tf_ssl.methods.dense.segmentation import Segmentation

IMAGES, MASKS, DEPTHS, BOXES = map(np.array, zip(*map(scene, range(4)), strict=True))
MASKS, DEPTHS, BOXES = MASKS.astype(np.int16), np.float32(DEPTHS / 1000), np.float32(BOXES)
# The replicas get unequal numbers of pixels and boxes that count.
MASKS[0, :20], DEPTHS[0, :20], BOXES[0, 1] = NO_CLASS, 0, (0, 0, 0, 0, NO_CLASS)
TASKS = {
    "segmentation": (
        Segmentation,
        {"mask_values": [0, 1, 2], "pixel_shares": [0.64, 0.16, 0.04]},
        MASKS,
    ),
    "depth": (Depth, {"typical_depth": 2.0}, DEPTHS),
    "detection": (Detection, {"class_names": NAMES, "anchors": [14, 14]}, BOXES),
}


def new_model(task, widths=(8, 8), **options):
    keras.utils.set_random_seed(0)
    kind, own, targets = TASKS[task]
    encoder = tf_ssl.backbone(strided_encoder(widths))
    model = kind(
        encoder, image_size=WIDTH, windows=Windows(zoom=(0.7, 1.4)), seed=3, **own, **options
    )
    model.compile(tf_ssl.SGD(0.05))
    return model, targets


@pytest.mark.parametrize("task", TASKS)
def test_two_replicas_equal_one(task, two_replicas):
    def step(model, targets):
        history = model.fit(IMAGES, targets, batch_size=4, verbose=0).history
        return [*values(model.weights), history["loss"][0]]

    alone = new_model(task)
    start = values(alone[0].encoder.trainable_weights)
    with two_replicas.scope():
        mirrored = new_model(task)
    assert_all_close(step(*mirrored), step(*alone), atol=1e-4)
    assert largest_change(start, values(alone[0].encoder.trainable_weights)) > 1e-4


@pytest.mark.parametrize(("power", "weights"), [(0, [1, 1, 1]), (0.5, [1, 2, 4])])
def test_the_segmentation_loss_is_the_mean_over_the_pixels_that_count(power, weights):
    model, images = new_model("segmentation", favour_rare=power)[0], np.float32(IMAGES)
    logs = log_softmax(model.logits(images, (HEIGHT, WIDTH), training=True), axis=-1)[MASKS >= 0]
    classes = MASKS[MASKS >= 0]
    expected = -np.average(logs[np.arange(len(logs)), classes], weights=np.take(weights, classes))
    assert np.mean(model.objective(images, np.int32(MASKS))) == pytest.approx(expected, rel=1e-5)


def test_the_depth_loss_is_the_reverse_huber_with_the_threshold_of_the_batch():
    model, images = new_model("depth")[0], np.float32(IMAGES)
    errors = abs(model.metres(images, (HEIGHT, WIDTH), training=True).numpy() - DEPTHS)[DEPTHS > 0]
    c = 0.2 * errors.max()
    expected = np.where(errors <= c, errors, (errors**2 + c**2) / (2 * c)).mean()
    assert np.mean(model.objective(images, DEPTHS)) == pytest.approx(expected, rel=1e-5)


def test_the_conv5_head_trains_the_last_stage_of_the_encoder(tmp_path):
    model, targets = new_model("detection", widths=(4,) * 5, box_head="conv5")
    last_kernel = model.encoder.trainable_weights[-3]
    before = last_kernel.numpy()
    model.fit(IMAGES, targets, batch_size=4, verbose=0)
    assert model.stride == 16
    assert abs(last_kernel.numpy() - before).max() > 0
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert_all_close(values(loaded.weights), values(model.weights), atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_masks_and_boxes_stay_on_their_objects_in_any_window(seed):
    windows = Windows(zoom=(0.6, 2.0), crop_size=(100, 120), color_jitter=0)
    draws = np.random.default_rng(seed).random((3, windows.draws_per_image), np.float32)
    window = windows.draw(draws, MASKS[1:] >= 0)
    shown = windows.show(np.float32(IMAGES[1:]), window, draws).numpy()
    masks = window.of_maps(5 * np.int32(MASKS[1:]), NO_CLASS).numpy()
    assert set(np.unique(masks)) == {NO_CLASS, 0, 5, 10}  # no blends
    assert not shown[masks == NO_CLASS].any()
    moved = window.of_boxes(BOXES[1:, :, :4]).numpy()
    for image, mask, corners, labels in zip(shown, masks, moved, BOXES[1:, :, 4], strict=True):
        for box, label in zip(corners, labels.astype(int), strict=True):
            for is_object, slack in ((mask == 5 * (label + 1), 0.51), (image[..., label] > 175, 1)):
                rows, columns = is_object.nonzero()
                edges = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                np.testing.assert_allclose(edges, box, atol=slack)


def test_windows_keep_to_the_annotated_part_and_a_zoom_brings_things_nearer():
    windows, targets = Windows(zoom=(2, 2), crop_size=16), np.zeros((50, 40, 40), np.float32)
    targets[:, 10:22, 5:25] = 3
    draws = np.random.default_rng(0).random((50, windows.draws_per_image), np.float32)
    moved = new_model("depth")[0].moved(targets, windows.draw(draws, targets > 0))
    np.testing.assert_allclose(moved, 1.5)


def test_matching_follows_the_thresholds_the_best_candidate_and_ignored_boxes():
    targets = np.float32([[[0, 0, 10, 10, 1], [50, 0, 54, 4, 0], [0, 50, 90, 90, IGNORED]]])
    candidates = [[0, 0, 10, 10], [0, 0, 10, 12], [0, 0, 10, 20], [0, 0, 10, 40], [50, 0, 60, 10]]
    candidates = tf.constant([[*candidates, [5, 55, 15, 65]]], tf.float32)
    match = boxes.match(candidates, tf.constant(targets), 0.3, 0.7, takes_best=True)
    assert match.is_object.numpy().tolist() == [[True, True, False, False, True, False]]
    assert match.is_background.numpy().tolist() == [[False, False, False, True, False, False]]
    assert match.classes.numpy()[0, [0, 1, 4]].tolist() == [1, 1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_of_crops_is_their_transpose_and_the_same_every_time(seed):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.random((2, 200, 2, 2)), axis=2) * (72, 48)
    corners[:, 0], corners[:, 1] = 0, [(0, 0), (72, 48)]
    regions = tf.constant(corners.reshape(2, -1, 4), tf.float32)
    features, other = (tf.constant(rng.normal(size=(2, 6, 9, 16)), tf.float32) for _ in range(2))
    upstream = tf.constant(rng.normal(size=(400, 3, 3, 16)), tf.float32)

    def gradient():
        with tf.GradientTape() as tape:
            tape.watch(features)
            crops = boxes.crops(features, regions, 8, 3)
        return tape.gradient(crops, features, upstream).numpy()

    # Crops are linear in the features, so any others give the exact directional derivative.
    expected = np.sum(np.float64(boxes.crops(other, regions, 8, 3)) * np.float64(upstream))
    assert np.sum(gradient() * np.float64(other)) == pytest.approx(expected, abs=0.01)
    assert len({gradient().tobytes() for _ in range(5)}) == 1


def test_crops_sample_the_middles_of_their_cells_and_anchors_sit_on_the_features():
    places = 8 * np.stack(np.meshgrid(np.arange(9), np.arange(6)), axis=-1)[None] + 0.5  # x, y
    crops = boxes.crops(np.float32(places), tf.constant([[[10.0, 4.0, 50.0, 24.0]]]), 8, 2).numpy()
    np.testing.assert_allclose(crops[0], [[[20, 9], [40, 9]], [[20, 19], [40, 19]]], atol=1e-4)
    anchors = boxes.anchor_grid(places, 8, [4, 6, 10, 2]).numpy().reshape(6, 9, 2, 4)
    np.testing.assert_allclose(
        anchors[:, :, 1], np.dstack([places[0] - (5, 1), places[0] + (5, 1)])
    )
