"""The encoder that a run starts from: a new one, a published one, a file or another run's."""

import pkgutil
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import keras

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.data import sources
from tf_ssl.data.decoders import kinds
from tf_ssl.data.listing import Source
from tf_ssl.networks import catalog, encoders, pretrained
from tf_ssl.networks.published import vit
from tf_ssl.networks.published.whisper import BANDS
from tf_ssl.runs import directory, models, request
from tf_ssl.runs.config import PretrainingConfig, RunConfig, config_of
from tf_ssl.serving.predictor import Predictor
from tf_ssl.tasks import building, defaults
from tf_ssl.training.checkpoints import CheckpointFiles, numbered

C = TypeVar("C", bound=RunConfig)


def make(config: RunConfig, any_size: bool = False) -> keras.Model:
    if not config.encoder_spec.weights:
        return building.new_encoder(config, any_size)
    loaded = load(config.encoder)
    if (own := loaded.input_shape[3]) not in (3, config.channel_count):
        raise UsageError(
            f"{config.encoder} takes {own} channels, and these files give {config.channel_count}."
        )
    loaded = encoders.with_channels(loaded, config.channel_count)
    # Loading draws seeds, and the heads must start the same from a run's copy of the file.
    keras.utils.set_random_seed(config.seed)
    return loaded


def load(name: str) -> keras.Model:
    """Returns an encoder with weights. For a run's `encoder.keras`, the run may be unfinished."""
    run_dir = Path(name).expanduser().parent
    stored = directory.config_of_encoder(Path(name).expanduser())
    if not stored or directory.read_summary(run_dir):
        if name.endswith(".keras"):
            with storage.reading(path := Path(name).expanduser()):
                zipfile.ZipFile(path).close()
        return pkgutil.resolve_name(catalog.spec_of(name).builder)(name)
    if (checkpoint := CheckpointFiles(run_dir / "checkpoints").newest()) is None:
        raise UsageError(f"{run_dir} has no checkpoint yet. Give another `encoder`.")
    config = config_of(stored)
    if config.encoder_spec.weights:
        config = config.replace(encoder=str(run_dir / directory.START_ENCODER))
    model = make(config)
    for variable, value in zip(model.variables, numbered(checkpoint, "encoder"), strict=True):
        variable.assign(value)
    return encoders.at_shape(model, config.shape)


def predictor(name: str, size: int | None, source: Source, on_gpu: bool) -> Predictor:
    """Returns a pretrained network, at a size that suits the images of `source`."""
    config = config_of(request.with_encoder_file({"encoder": name}) | {"image_size": size})
    if not config.encoder_spec.weights:
        raise UsageError(f"{name} has no trained weights. Give one such as {catalog.DINOV2}.")
    config = config.replace(**config.like() or kinds.settings_for(source))
    split = next(iter(source.splits.values()))
    side = sources.typical_side(source._replace(splits={"train": split}), fewest=1, spec=config)
    config = with_input(config, side, on_gpu)[0]
    return models.as_predictor(lambda: make(config), config.input)


def is_transformer(config: RunConfig) -> bool:
    if config.encoder_spec.weights == "file":
        return bool(vit.found_in(load(config.encoder), "tokens"))
    return bool(config.encoder_spec.weights) and pretrained.input_sizes(config.encoder)[1] > 1


def with_input(config: C, side: int, on_gpu: bool) -> tuple[C, bool]:
    """Settles the input for images of that shorter side. Says if the encoder is pretrained."""
    spec, fixed = config.encoder_spec, (None, None)
    is_pretrained = spec.weights == "published"
    if spec.weights == "file":
        model = load(config.encoder)
        fixed, is_pretrained = model.input_shape[1:3], not encoders.looks_new(model)
    if config.is_sound and spec.weights == "published":
        config = config.replace(image_size=config.image_size or BANDS)
    size = fixed[0] or config.image_size or defaults.image_size(config.encoder, side, on_gpu)
    if fixed[0] or not spec.is_pooled:
        width = fixed[1] or (config.replace(image_size=size).width if fixed[0] else size)
        sizes: dict[str, Any] = {"image_size": size, "image_width": width}
        sizes |= {"view_size": size} if isinstance(config, PretrainingConfig) else {}
        for name in config.given & sizes.keys():
            if getattr(config, name) != sizes[name]:
                raise UsageError(
                    f"{config.encoder} takes images of {width} x {size} pixels only. Leave out "
                    f"`{name}`."
                )
        sizes["image_width"] = None if width == size and not config.is_sound else width
        config = config.replace(**sizes, given=config.given | sizes.keys())
    config = config.replace(image_size=size)
    if config.is_cropped:
        config = config.with_defaults(decoded_side=defaults.decoded_side(max(config.shape), side))
    return config, is_pretrained
