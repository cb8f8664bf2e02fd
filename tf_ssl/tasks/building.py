"""Builds a method and its optimizer from a config, on any Keras backend."""

import pkgutil
from typing import Any

import keras

from tf_ssl import optimizers
from tf_ssl.augment.settings import AugmentSettings, ViewSettings
from tf_ssl.augment.supervised import Augment
from tf_ssl.augment.views import View
from tf_ssl.networks import catalog, resnet
from tf_ssl.runs.config import PretrainingConfig, RunConfig

_OPTIMIZERS = {"lars": optimizers.LARS, "sgd": optimizers.SGD, "muon": optimizers.Muon}
_OPTIMIZERS |= {"adamw": keras.optimizers.AdamW}


def new_encoder(config: RunConfig, any_size: bool) -> keras.Model:
    build = pkgutil.resolve_name(config.encoder_spec.builder)
    any_size |= config.height != config.width
    model = build(
        config.encoder, config.image_size, any_size, config.normalization, config.shape[2]
    )
    if config.zero_init:
        resnet.silence_branches(model)
    return model


def method(config: RunConfig, encoder: keras.Model, kind: Any = None, **options: Any) -> Any:
    """Returns the built model. `options` are those that follow from the data, as a classifier's."""
    options |= config.method_settings.as_dict()
    if isinstance(config, PretrainingConfig):
        options["views"] = views(config, config.view_shape)
    else:
        options["augment"] = augment(config)
    model = (kind or pkgutil.resolve_name(config.entry.model))(encoder, seed=config.seed, **options)
    model.build((None, *config.shape))
    return model


def views(config: PretrainingConfig, size: tuple[int, int]) -> list[View]:
    return [View(size, view, seed=view, **ViewSettings.pick(config).as_dict()) for view in (0, 1)]


def augment(config: RunConfig) -> Augment:
    settings = ViewSettings.pick(config).as_dict() | AugmentSettings.pick(config).as_dict()
    means = catalog.NORMALIZATIONS[config.normalization][0]
    fill = [255 * mean for mean in means] if config.channel_count == 3 else 255 * means[1]
    return Augment(config.shape[:2], fill=fill, seed=0, **settings)


def optimizer(config: RunConfig, steps: int) -> keras.Optimizer:
    warmup = max(round(config.warmup * steps), config.shortest_warmup) if config.warmup else 0
    peak, steps = config.learning_rate, max(steps, warmup + 1)
    if config.schedule == "cosine":
        rate = optimizers.warmup_cosine(peak, steps, warmup)
    else:
        drops = [round(share * steps) for share in config.drops]
        rate = optimizers.WarmupDrops(peak, drops, warmup, config.drop_factors)
    options = {"nesterov": True} if config.nesterov else {}
    made = _OPTIMIZERS[config.optimizer](rate, weight_decay=config.weight_decay, **options)
    if config.optimizer == "adamw":
        made.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "scale"])
    if config.precision == "mixed_float16":
        return keras.optimizers.LossScaleOptimizer(made)
    return made
