"""What every method in the table must do."""

import pkgutil
import re
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Crash, CrashAt, assert_all_close, largest_change, pixels, tiny_encoder, values

import tf_ssl
from tf_ssl.methods import table
from tf_ssl.networks import encoders

IMAGES, LABELS = pixels(24), np.arange(24) % 3

# The manual's example of a new method stands beside the package's own.
PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
SIMSIAM = re.findall(r"```python\n(.*?)```", PAGE, re.S)[0]
exec(SIMSIAM, vars(sys.modules.setdefault("simsiam", types.ModuleType("simsiam"))))
METHODS = table.METHODS | {"simsiam": table.Entry("simsiam:SimSiam", None, "pretraining")}
METHODS["fast_byol"] = METHODS["byol"]

every_method = pytest.mark.parametrize("method", METHODS)


def new_model(method, optimizer=None, **compile_options):
    keras.utils.set_random_seed(0)
    kind = pkgutil.resolve_name(METHODS[method].model)
    options = {
        "byol": {"hidden_size": 16},
        "fast_byol": {"hidden_size": 16, "projection_size": 4, "whiten_targets": True}
        | {"small_views": 2},
        "simsiam": {"hidden_size": 64},
    }.get(method, {})
    if METHODS[method].family == "classification":
        options = {
            "num_classes": 3,
            "augment": tf_ssl.Augment(8, padding=1, cutout=2),
            "cutmix": 0.7,
        }
    if METHODS[method].family == "few_shot":
        options = {"ways": 2, "shots": 2, "queries": 2, "transforms": "rotation2"}
        options["augment"] = tf_ssl.Augment(8, padding=1)
    elif method == "distill":
        pixels = keras.Input((12, 12, 3))
        features = tiny_encoder(12)(pixels)
        outputs = {"embedding": features, "logits": keras.layers.Dense(3)(features)}
        options = {"teacher": keras.Model(pixels, outputs), "augment": tf_ssl.Augment(8, padding=1)}
    elif method == "sla":
        options["balance"] = tf_ssl.Balance([90, 9, 2], ldam=True, reweight_from=1)
    model = kind(tiny_encoder(None if method == "fast_byol" else 8), seed=5, **options)
    model.compile(optimizer or tf_ssl.SGD(0.1, weight_decay=1e-3), **compile_options)
    return model


def three_steps(model):
    """Returns the weights and the loss."""
    history = model.fit(IMAGES, LABELS, batch_size=8, verbose=0).history
    return [*values(model.weights), history["loss"][0]]


@every_method
def test_two_replicas_equal_one(method, two_replicas):
    alone = new_model(method)
    start, expected = values(alone.encoder.weights), three_steps(alone)
    with two_replicas.scope():
        mirrored = new_model(method)
    assert_all_close(three_steps(mirrored), expected, atol=1e-4)
    assert largest_change(start, values(alone.encoder.weights)) > 0.01
    assert not mirrored.encoder.layers[2].synchronized
    for weight in mirrored.weights:
        np.testing.assert_array_equal(*two_replicas.experimental_local_results(weight.value))


@pytest.mark.parametrize("method", ["byol", "sla"])
def test_loss_scaling_and_clipping_see_the_whole_gradient(method, two_replicas):
    with two_replicas.scope():
        optimizer = keras.optimizers.LossScaleOptimizer(tf_ssl.SGD(0.5, global_clipnorm=0.1))
        scaled = new_model(method, optimizer)
    plain = new_model(method, tf_ssl.SGD(0.5, global_clipnorm=0.1))
    assert_all_close(three_steps(scaled), three_steps(plain), atol=1e-4)


def test_an_overflow_on_one_replica_skips_the_step_on_all(two_replicas):
    def penalty(weight):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.reduce_sum(weight) * tf.where(tf.equal(replica, 1), np.inf, 0.0)

    with two_replicas.scope():
        model = new_model("supervised", keras.optimizers.LossScaleOptimizer(tf_ssl.SGD(0.1)))
    model.encoder.layers[1].kernel.regularizer = penalty
    before = values(model.trainable_weights)
    three_steps(model)
    assert_all_close(values(model.trainable_weights), before, atol=0)


def test_muon_resumes_exactly_with_accumulation_and_agrees_on_two_replicas(two_replicas, tmp_path):
    def fit(strategy, *callbacks):
        with strategy.scope():
            model = new_model("supervised", tf_ssl.Accumulate(tf_ssl.Muon(0.05), 2))
        model.fit(IMAGES, LABELS, 4, callbacks=callbacks, verbose=0)
        return values(model.weights)

    with pytest.raises(Crash):
        fit(two_replicas, tf_ssl.Resume(tmp_path, seconds=0), CrashAt(3))
    whole = fit(two_replicas)
    assert_all_close(fit(two_replicas, tf_ssl.Resume(tmp_path), CrashAt(0)), whole, atol=0)
    assert_all_close(fit(tf.distribute.get_strategy()), whole, atol=1e-4)


@every_method
def test_accumulation_on_several_replicas_is_refused_by_name(method, two_replicas):
    with two_replicas.scope():
        model = new_model(method, tf_ssl.SGD(gradient_accumulation_steps=2))
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        three_steps(model)


@pytest.mark.parametrize("method", ["byol", "sla"])
def test_our_accumulation_on_two_replicas_equals_that_of_keras_on_one(method, two_replicas):
    def schedule(**options):
        return tf_ssl.SGD(tf_ssl.warmup_cosine(0.5, 3), global_clipnorm=0.1, **options)

    with two_replicas.scope():
        scaled = keras.optimizers.LossScaleOptimizer(schedule())
        ours = new_model(method, tf_ssl.Accumulate(scaled, 2))
    stock = new_model(method, schedule(gradient_accumulation_steps=2))
    for model in (ours, stock):
        model.fit(IMAGES, LABELS, batch_size=8, epochs=2, verbose=0)
    assert ours.optimizer.iterations.numpy() == 3
    assert_all_close(values(ours.weights), values(stock.weights), atol=1e-4)


def test_a_paced_encoder_waits_and_then_takes_a_share_of_each_update(two_replicas):
    def first_step(*pace):
        with two_replicas.scope():
            model = new_model("supervised")
        model.pace_encoder(*pace)
        before = values(model.encoder.weights)
        model.fit(IMAGES, LABELS, verbose=0)
        return [
            after - old for after, old in zip(values(model.encoder.weights), before, strict=True)
        ]

    full, slow = first_step(1), first_step(0.1)
    assert_all_close(slow, [0.1 * change for change in full[:3]] + full[3:], atol=1e-6)
    assert not any(change.any() for change in first_step(0.1, 1))


@every_method
def test_a_fit_resumes_exactly_from_the_middle_of_an_epoch(method, tmp_path):
    def fit(*callbacks):
        model = new_model(method, tf_ssl.Accumulate(keras.optimizers.AdamW(0.01), 2))
        history = model.fit(IMAGES, LABELS, 8, epochs=3, callbacks=callbacks, verbose=0).history
        return [*values(model.weights), history["loss"][-2:]]

    with pytest.raises(Crash):
        fit(tf_ssl.Resume(tmp_path, seconds=0), CrashAt(5))
    assert_all_close(fit(tf_ssl.Resume(tmp_path), CrashAt(0)), fit(), atol=0)


@every_method
def test_the_step_compiles_with_xla(method):
    model = new_model(method, tf_ssl.Accumulate(tf_ssl.SGD(0.3), 3), jit_compile=True)
    start = values(model.encoder.weights)
    assert np.isfinite(three_steps(model)[-1])
    assert model.jit_compile
    assert largest_change(start, values(model.encoder.weights)) > 0.01


def test_the_manuals_method_is_short():
    assert len(SIMSIAM.splitlines()) <= 60


@every_method
def test_the_encoder_is_exported_as_stock_keras(method, tmp_path):
    model = new_model(method)
    model.encoder.save(tmp_path / "encoder.keras")
    with zipfile.ZipFile(tmp_path / "encoder.keras") as archive:
        assert b"tf_ssl" not in archive.read("config.json")
    encoders.load(tmp_path / "encoder.keras").export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(saved.serve(np.float32(IMAGES)), model.encoder(IMAGES), atol=1e-5)


def test_every_saved_model_trains_on_in_a_new_process(tmp_path):
    models = {method: new_model(method) for method in METHODS}
    for method, model in models.items():
        three_steps(model)
        model.save(tmp_path / f"{method}.keras")
    (tmp_path / "simsiam.py").write_text(SIMSIAM)
    np.savez(tmp_path / "data.npz", IMAGES, LABELS)
    script = """
import sys, simsiam, tf_ssl, keras, numpy as np
for method in sys.argv[1:]:
    model = keras.saving.load_model(f"{method}.keras")
    model.fit(*np.load("data.npz").values(), batch_size=8, verbose=0)
    np.savez(method, *model.get_weights())
"""
    subprocess.run([sys.executable, "-c", script, *models], cwd=tmp_path, check=True)
    for method, model in models.items():
        weights = np.load(tmp_path / f"{method}.npz").values()
        assert_all_close(weights, three_steps(model)[:-1], atol=1e-6)
