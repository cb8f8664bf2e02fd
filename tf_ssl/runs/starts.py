"""The encoder that a run starts from: a new one, a published one, a file or another run's."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras

from tf_ssl import storage
from tf_ssl.errors import UsageError, first_line
from tf_ssl.methods.checkpoint_files import CheckpointFiles, numbered
from tf_ssl.networks import catalog, encoders
from tf_ssl.networks.pretrained import pretrained
from tf_ssl.runs import assembly, directory, export


def encoder(values: Mapping[str, Any], any_size: bool) -> keras.Model:
    """Returns a new network, or a trained encoder."""
    name = values["encoder"]
    if catalog.has_weights(name):
        loaded = load_encoder(name)
        # Loading draws seeds, and the heads must start the same from a run's copy of the file.
        keras.utils.set_random_seed(values["seed"])
        return loaded
    return assembly.new_encoder(values, any_size)


class Start(NamedTuple):
    size: int | None  # of the input, if the encoder insists on one
    is_trained: bool


def inspect(name: str) -> Start:
    if not name.endswith(".keras"):
        return Start(None, catalog.is_published(name))
    model = load_encoder(name)
    return Start(model.input_shape[1], not encoders.looks_new(model))


def load_encoder(name: str) -> keras.Model:
    """Returns a trained encoder. For a run's `encoder.keras`, the run need not be finished."""
    if catalog.is_published(name):
        return pretrained(name)
    path = Path(name).expanduser()
    config = directory.config_of_encoder(path)
    if config and not directory.read_summary(path.parent):
        return _encoder_so_far(path.parent, config)
    with storage.reading(path):
        zipfile.ZipFile(path).close()  # Keras calls a truncated archive a missing file
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
        shape = encoders.declared_shape(model) or (None, None, 3)
        if shape[0] != shape[1] or shape[2] != 3:
            raise ValueError(f"it takes images of shape {shape}, not square RGB ones")
        model = encoders.as_encoder(model, shape)
    except Exception as error:  # Keras raises many kinds for a model that it cannot build
        cause = first_line(error)
        raise UsageError(
            f"Cannot use {name} as the encoder: {cause}. Give a .keras image model made of stock "
            "Keras layers."
        ) from error
    for layer in encoders.all_layers(model):
        layer.dtype_policy = "float32"  # --precision decides, and only for training
    return model


def _encoder_so_far(run_dir: Path, config: Mapping[str, Any]) -> keras.Model:
    checkpoint = CheckpointFiles(run_dir / "checkpoints").newest()
    if checkpoint is None:
        raise UsageError(f"{run_dir} has no checkpoint yet. Give another --encoder.")
    if catalog.has_weights(config["encoder"]):
        config = {**config, "encoder": str(run_dir / directory.START_ENCODER)}
    model = encoder(config, any_size=False)
    for variable, value in zip(model.variables, numbered(checkpoint, "encoder"), strict=True):
        variable.assign(value)
    return export.at_size(model, config["image_size"])
