"""`fit` in user code: the encoders, data and callbacks that it takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import largest_change, pixels, tiny_encoder, values
from keras import layers

import tf_ssl

IMAGES, LABELS = pixels(12), np.arange(12) % 3


def compiled(encoder=None, **options):
    model = tf_ssl.BYOL(encoder or tiny_encoder(), hidden_size=8, projection_size=4, **options)
    model.compile(tf_ssl.SGD(0.1))
    return model


def slices(data):
    return tf.data.Dataset.from_tensor_slices(data)


class Subclassed(keras.Model):
    """Cannot be cloned: it takes a layer and has no `get_config`."""

    def __init__(self, convolution):
        super().__init__()
        self.convolution, self.norm = convolution, layers.BatchNormalization()
        self.dropout = layers.Dropout(0.1)

    def call(self, x, training=False):
        return self.dropout(self.norm(self.convolution(x), training=training), training=training)


ENCODERS = {
    "functional, any size": lambda: tf_ssl.resnet("resnet8"),
    "unpooled": lambda: tiny_encoder(pooled=False),
    "unbuilt": lambda: keras.Sequential([layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(5)]),
    "subclassed": lambda: Subclassed(layers.Conv2D(4, 3)),
    "tokens": lambda: keras.Sequential([layers.Conv2D(4, 4, 4), layers.Reshape((-1, 4))]),
    "smaller than the images": lambda: tiny_encoder(size=6),
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_any_encoder_is_trained_in_place(kind):
    encoder = ENCODERS[kind]()
    model = compiled(encoder)
    model.fit(IMAGES, verbose=0)
    before = values(encoder.trainable_weights)
    model.fit(IMAGES, verbose=0)
    assert largest_change(before, values(encoder.trainable_weights)) > 0
    size = model.views[0].height
    assert (
        model.predict(pixels(2, size), verbose=0).ndim
        == model.encoder(pixels(2, size) * 1.0).ndim
        == 2
    )


DATA = {
    "arrays with labels": lambda: (IMAGES, LABELS),
    "floats": lambda: (IMAGES.astype("float64"),),
    "gray without a channel axis": lambda: (IMAGES[..., 0],),
    "batches": lambda: (slices(IMAGES).batch(4),),
    "single images with names": lambda: (slices((IMAGES, LABELS.astype(str))),),
    "dictionaries": lambda: (slices({"image": IMAGES, "id": LABELS.astype(str)}).batch(5),),
}


@pytest.mark.parametrize("kind", DATA)
def test_fit_and_validation_take_every_form_of_data(kind):
    model, data = compiled(), DATA[kind]()
    validation = data if len(data) > 1 else data[0]
    history = model.fit(
        *data, batch_size=4, epochs=2, validation_data=validation, verbose=0
    ).history
    assert model.step.numpy() == 6
    assert all(0 < loss < 8 for loss in history["loss"] + history["val_loss"])


def test_a_gray_encoder_trains_on_gray_images():
    history = compiled(tiny_encoder(channels=1)).fit(IMAGES[..., :1], verbose=0).history
    assert 0 < history["loss"][0] < 8


def test_uneven_and_tiny_batches_with_strings_train_on_two_replicas(two_replicas):
    with two_replicas.scope():
        model = compiled(Subclassed(layers.Conv2D(4, 3)))
    dataset = slices((IMAGES[:11], LABELS[:11].astype(str))).batch(5)
    history = model.fit(dataset, validation_data=IMAGES[:3], verbose=0).history
    assert model.step.numpy() == 3
    assert np.isfinite(history["loss"] + history["val_loss"]).all()


def test_validation_repeats_and_changes_nothing():
    model = compiled()
    before = values(model.weights)
    assert model.evaluate(IMAGES, verbose=0) == model.evaluate(IMAGES, verbose=0)
    assert largest_change(before, values(model.weights)) == 0


def test_stock_callbacks_work(tmp_path):
    callbacks = [
        keras.callbacks.EarlyStopping(min_delta=9, patience=1, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board"),
    ]
    history = compiled().fit(
        IMAGES, epochs=5, validation_split=0.25, callbacks=callbacks, verbose=0
    )
    assert len(history.epoch) == 2
    assert "val_loss" in (tmp_path / "log.csv").read_text()
    assert isinstance(keras.saving.load_model(tmp_path / "best.keras"), tf_ssl.BYOL)


def test_users_view_layers_are_used_and_saved(tmp_path):
    views = keras.Sequential([layers.RandomCrop(6, 6), layers.RandomFlip(), tf_ssl.View(6)])
    model = compiled(tiny_encoder(size=None), views=views)
    model.fit(IMAGES, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.views[1](IMAGES, training=True).shape == (12, 6, 6, 3)
    assert np.isfinite(loaded.fit(IMAGES, verbose=0).history["loss"][0])


@pytest.mark.parametrize("preprocess", [lambda x: x / 255 - 0.5, layers.Rescaling(1 / 255, -0.5)])
def test_preprocess_becomes_part_of_the_saved_encoder(preprocess, tmp_path):
    network = tiny_encoder()
    model = compiled(network, preprocess=preprocess)
    model.encoder.save(tmp_path / "encoder.keras")
    model.save(tmp_path / "model.keras")
    for name in ("encoder.keras", "model.keras"):
        loaded = keras.saving.load_model(tmp_path / name)
        np.testing.assert_allclose(loaded(IMAGES), network(IMAGES / 255 - 0.5), atol=1e-6)


def test_frozen_layers_stay_frozen():
    encoder = tiny_encoder()
    encoder.trainable = False
    before = values(encoder.weights)
    compiled(encoder).fit(IMAGES, verbose=0)
    assert largest_change(before, values(encoder.weights)) == 0


def test_regularizers_count():
    encoder = keras.Sequential([layers.Conv2D(4, 3, kernel_regularizer=keras.regularizers.L2(100))])
    assert compiled(encoder).fit(IMAGES, verbose=0).history["loss"][0] > 8


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda: IMAGES / 255, {}, "0-255"),
        (lambda: slices((IMAGES - 128.0) / 60).batch(4), {}, "0-255"),
        (lambda: IMAGES.astype("uint16") * 257, {}, "0-255"),
        (lambda: IMAGES.transpose(0, 3, 1, 2), {}, "RGB or gray"),
        (lambda: IMAGES[:1], {}, "at least 2"),
        (lambda: IMAGES[:0], {}, "array of images"),
        (lambda: iter(IMAGES), {}, "array of images"),
        (lambda: slices(IMAGES).batch(99, drop_remainder=True), {}, "empty"),
        (lambda: slices({"photo": IMAGES}), {}, "'image' entry"),
        (lambda: IMAGES, {"sample_weight": LABELS}, "sample_weight"),
    ],
)
def test_bad_data_is_refused_with_the_cause(data, options, message):
    with pytest.raises(ValueError, match=message):
        compiled().fit(data(), **options)


class Pairs(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.epochs = 0

    def __len__(self):
        return 3

    def __getitem__(self, number):  # it never raises IndexError, as users' often do not
        rows = slice(5 * (number % 3), 5 * (number % 3) + 5)
        return IMAGES[rows], np.eye(3)[LABELS[rows]]

    def on_epoch_end(self):
        self.epochs += 1


def flow(folder):
    for i, image in enumerate(IMAGES):
        (folder / str(LABELS[i])).mkdir(exist_ok=True)
        keras.utils.save_img(folder / str(LABELS[i]) / f"{i}.png", image, scale=False)
    generator = tf.keras.preprocessing.image.ImageDataGenerator()
    return generator.flow_from_directory(folder, (8, 8), batch_size=5)


@pytest.mark.parametrize("make", [lambda _: Pairs(), flow])
def test_a_py_dataset_trains_for_its_length(make, tmp_path, two_replicas):
    with two_replicas.scope():
        classifier = tf_ssl.Supervised(tiny_encoder(), 3)
        classifier.compile("adam")
    for model in (compiled(), classifier):
        data = make(tmp_path)
        history = model.fit(data, epochs=2, validation_data=make(tmp_path), verbose=0).history
        assert model.step.numpy() == 6
        assert getattr(data, "epochs", 2) >= 2
        assert np.isfinite(history["val_loss"]).all()


def test_one_hot_labels_train_as_indices_do():
    def trained(*data):
        keras.utils.set_random_seed(0)
        model = tf_ssl.Supervised(tiny_encoder(), 3)
        model.compile("adam")
        model.fit(*data, shuffle=False, verbose=0)
        return values(model.weights)

    rows, expected = np.eye(3)[LABELS], trained(IMAGES, LABELS)
    for data in ((IMAGES, rows), (slices((IMAGES, rows)),)):
        assert largest_change(trained(*data), expected) < 1e-6
    with pytest.raises(ValueError, match="one-hot"):
        trained(IMAGES, rows / 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="one-hot"):
        trained(slices((IMAGES, 1 - rows)))


def test_two_replicas_predict_a_short_last_batch(two_replicas):
    with two_replicas.scope():
        model = tf_ssl.SLA(tiny_encoder(), 3)
        models = compiled(), model, model.classifier()
    for each in models:
        predicted = each.predict(IMAGES[:9], batch_size=4, verbose=0)
        np.testing.assert_allclose(predicted, each(IMAGES[:9]), atol=1e-6)
