"""Small encoders and images that several test files use."""

import shutil

import keras
import numpy as np
from keras import layers
from PIL import Image

from tf_ssl.core.budget import Budget
from tf_ssl.data import sources
from tf_ssl.data.listing import Source
from tf_ssl.data.spec import CacheSettings, InputSpec
from tf_ssl.workflows.evaluate import evaluate
from tf_ssl.workflows.protocol_settings import EvaluateConfig

CLASSES = ["<script>alert(1)<\\script>", "=1+1", "bleu é"]


def write_colours(folder, count, seed, classes=CLASSES):
    """Noise, so without an 'up', in which each class has a stronger channel."""
    for name in classes:
        (folder / name).mkdir(parents=True)
        channel = CLASSES.index(name) if name in CLASSES else 0
        for i, image in enumerate(pixels(count, 8, seed + channel) // 2):
            image[..., channel] += 30
            Image.fromarray(image).save(folder / name / f"{i}.png")


def pixels(count, size=8, seed=0, channels=3):
    height, width = (size, size) if isinstance(size, int) else size
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, channels), np.uint8)


def smooth_picture(height, width, seed=0):
    coarse = Image.fromarray(pixels(1, (4, 5), seed)[0])
    return coarse.resize((width, height), Image.Resampling.BICUBIC)


def tiny_encoder(size=8, channels=3, pooled=True):
    return keras.Sequential(
        [
            keras.Input((size, size, channels)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(8, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            *([layers.GlobalAveragePooling2D()] if pooled else []),
        ]
    )


def write_images(folder, count, size=16, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for i, image in enumerate(pixels(count, size, seed)):
        Image.fromarray(image).save(folder / f"{i:03}.png")
    return folder


def decoded(source, side=16, **settings):
    source = source if isinstance(source, Source) else sources.open_source(str(source))
    spec = InputSpec.pick({"decoded_side": side, "framing": "crop"} | settings)
    return sources.decode(source, spec, CacheSettings.pick(settings))


def evaluated(**settings):
    return evaluate(EvaluateConfig.of(settings), Budget())


def difference(first, second):
    return np.abs(np.float32(first) - np.float32(second))


class Crash(Exception):
    pass


class CrashAt(keras.callbacks.Callback):
    """Ends `fit` without warning, before the model takes batch number `step`."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_train_batch_begin(self, batch, logs=None):
        if self.model.step.numpy() == self.step:
            raise Crash


def values(variables):
    return [variable.numpy().copy() for variable in variables]


def assert_all_close(actual, expected, atol):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=atol, rtol=0)


def largest_change(first, second):
    return max(np.abs(a - b).max() for a, b in zip(first, second, strict=True))


def numeric_gradient(loss, weight):
    gradient = np.zeros_like(weight)
    for index in np.ndindex(weight.shape):
        for sign in (1, -1):
            weight[index] += sign * 1e-6
            gradient[index] += sign * loss() / 2e-6
            weight[index] -= sign * 1e-6
    return gradient


def browser_page(driver):
    """Returns a page of Chromium, and a list that collects its requests, dialogs and errors."""
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
    events = []
    for kind in ("dialog", "pageerror", "console", "request"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    return page, events
