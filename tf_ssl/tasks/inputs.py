"""Opens and decodes a run's images. Loads without Keras."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_ssl.core.messages import log
from tf_ssl.data import class_splits, sources
from tf_ssl.data.annotations import reading
from tf_ssl.data.decoders import kinds
from tf_ssl.data.listing import Source
from tf_ssl.data.sources import Decoded
from tf_ssl.runs import manifest
from tf_ssl.runs.config import DenseConfig, FewShotConfig, PretrainingConfig, RunConfig
from tf_ssl.runs.request import Request


class Listed(NamedTuple):
    sources: dict[str, Source]  # by their setting: `data`, and perhaps `labeled`
    side: int  # the shorter side of a typical image; for a dense task, the longer
    class_names: list[str] | None = None  # if they are not those of the training images
    input: Mapping[str, Any] = {}  # what a new run takes over of its bands or sound


def open_sources(config: RunConfig, is_new: bool = False) -> Listed:
    if isinstance(config, DenseConfig):
        data = reading.open_source(config.data, config.method, config)
        return Listed({"data": data}, sources.typical_side(data, max))
    data, own = sources.open_source(config.data), config.like()
    if is_new and not own:
        own = kinds.settings_for(data, config.channels)
    spec = config.input.replace(**own)
    listed = Listed({"data": data}, sources.typical_side(data, spec=spec), input=own)
    if isinstance(config, FewShotConfig):
        episode = config.method_settings.episode
        data = class_splits.shared_out(data, config.class_split, episode, config.split_seed)
        return listed._replace(sources={"data": data}, class_names=class_splits.class_names(data))
    if isinstance(config, PretrainingConfig) and config.labeled:
        listed.sources["labeled"] = sources.open_source(config.labeled)
        sources.typical_side(listed.sources["labeled"], spec=spec)  # refuses a set without images
    return listed


def read(listed: Listed, config: RunConfig, request: Request) -> dict[str, Decoded]:
    """Decodes the images, and refuses them if the run exists and has others."""
    data = sources.decode(listed.sources["data"], config.input, config, listed.class_names)
    if isinstance(config, DenseConfig):
        data = reading.annotate(data, config.method, config)
    inputs = {"data": data}
    if labeled := listed.sources.get("labeled"):
        inputs["labeled"] = sources.decode(labeled, data.spec, config)
    manifest.check_images(inputs, request)
    for note in dict.fromkeys(note for each in inputs.values() for note in each.notes):
        log.info(note)
    return inputs
