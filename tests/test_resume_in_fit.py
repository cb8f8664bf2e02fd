"""`tf_ssl.Resume` in user code. The contract test covers every method on arrays."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Crash, CrashAt, assert_all_close, pixels, tiny_encoder, values

import tf_ssl

IMAGES = pixels(20)


def new_model(rate=0.1, **options):
    keras.utils.set_random_seed(0)
    encoder = keras.Sequential([tiny_encoder(), keras.layers.Dropout(0.2)])
    model = tf_ssl.BYOL(encoder, **{"hidden_size": 8, "projection_size": 4} | options)
    model.compile(tf_ssl.SGD(rate))
    return model


def shuffled():
    options = tf.data.Options()
    options.autotune.enabled = False  # every fit would wait for its thread to end
    dataset = tf.data.Dataset.from_tensor_slices(IMAGES).shuffle(20, seed=1).batch(6)
    return dataset.with_options(options)


DATA = {
    "shuffled": lambda: {"x": shuffled()},
    "unknown length": lambda: {"x": shuffled().filter(lambda _: True)},
    "endless": lambda: {"x": shuffled().repeat(), "steps_per_epoch": 4},
    "validated": lambda: {"x": IMAGES, "batch_size": 4, "validation_split": 0.2},
}


@pytest.mark.parametrize("kind", DATA)
def test_data_order_and_other_callbacks_carry_on(kind, tmp_path):
    def fit(folder, *crash):
        model = new_model()
        callbacks = [
            tf_ssl.Resume(tmp_path / folder, seconds=0),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
            keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9),
            *crash,
        ]
        history = model.fit(**DATA[kind](), epochs=5, callbacks=callbacks, verbose=0).history
        return [*values(model.weights), *(series[-2:] for series in history.values())]

    for step in (6, 12):  # within an epoch, and at its end
        with pytest.raises(Crash):
            fit("broken", CrashAt(step))
    assert_all_close(fit("broken"), fit("whole"), atol=0)


def test_a_finished_fit_only_loads_its_result(tmp_path, caplog):
    first, second = new_model(), new_model(seed=77)
    first.fit(IMAGES, epochs=2, callbacks=[tf_ssl.Resume(tmp_path)], verbose=0)
    history = second.fit(IMAGES, epochs=2, callbacks=[tf_ssl.Resume(tmp_path)], verbose=0)
    assert not history.epoch
    assert "finished" in caplog.text
    assert_all_close(values(second.weights), values(first.weights), atol=0)


def test_changes_are_refused_by_name(tmp_path):
    def fit(model, images=IMAGES, epochs=1):
        model.fit(images, epochs=epochs, callbacks=[tf_ssl.Resume(tmp_path)], verbose=0)

    fit(new_model())
    for change, message in [
        (lambda: fit(new_model(), epochs=2), "has epochs=1. Received: 2"),
        (lambda: fit(new_model(), IMAGES[::-1]), "has images="),
        (lambda: fit(new_model(0.5)), "has optimizer.learning_rate=0.1"),
        (lambda: fit(new_model(hidden_size=9)), "has hidden_size=8"),
        (lambda: fit(new_model(views=tf_ssl.view_pair(8, flip=0))), "has views.0.flip=0.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            change()


def test_another_dataset_is_noticed(tmp_path):
    def fit(images):
        dataset = tf.data.Dataset.from_tensors(images)
        new_model().fit(dataset, callbacks=[tf_ssl.Resume(tmp_path)], verbose=0)

    fit(IMAGES[:10])
    with pytest.warns(UserWarning, match="starts with other images"):
        fit(IMAGES[10:])


def test_ctrl_c_saves_and_the_same_model_can_go_on(tmp_path):
    def interrupt(batch, logs):
        if model.step.numpy() == 2:
            os.kill(os.getpid(), signal.SIGINT)

    model, whole, resume = new_model(), new_model(), tf_ssl.Resume(tmp_path)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    stopper = keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(IMAGES, batch_size=4, epochs=2, callbacks=[resume, stopper], verbose=0)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert max(tmp_path.glob("*.npz")).name == "step-000000003.npz"
    model.fit(IMAGES, batch_size=4, epochs=2, callbacks=[resume], verbose=0)
    whole.fit(IMAGES, batch_size=4, epochs=2, verbose=0)
    assert_all_close(values(model.weights), values(whole.weights), atol=0)


def test_the_step_is_traced_once(tmp_path):
    model, traces = new_model(), []
    objective = model.objective
    vars(model)["objective"] = lambda *views: traces.append(1) or objective(*views)
    model.fit(IMAGES, batch_size=6, epochs=30, callbacks=[tf_ssl.Resume(tmp_path, 0)], verbose=0)
    assert np.sum(traces) == 1


def test_a_renamed_callback_keeps_its_state_by_its_key_and_never_loses_it_in_silence(tmp_path):
    def fit(name, crash, **attributes):
        def count(self, batch, logs=None):
            self.count = self.model.step.numpy() * self.factor

        members = {"remembered": ("factor",), "factor": 1, "on_train_batch_end": count}
        counter = type(name, (keras.callbacks.Callback,), members | attributes)()
        callbacks = [tf_ssl.Resume(tmp_path, seconds=0), counter, CrashAt(crash)]
        with pytest.raises(Crash):
            new_model().fit(IMAGES, batch_size=4, callbacks=callbacks, verbose=0)
        return counter.count

    assert fit("Old", 1, factor=10) == 10
    assert fit("New", 2, checkpoint_key="Old") == 20
    with pytest.warns(UserWarning, match=r"Old1\.factor"):
        fit("New", 3)
