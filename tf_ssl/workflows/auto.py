"""Goes from images and a few labels to an exported classifier, with the evidence."""

from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.core.outputs import Output, OverwriteSettings
from tf_ssl.core.settings import Config, setting, setting_of
from tf_ssl.data import sources, splits
from tf_ssl.data.listing import Source
from tf_ssl.data.spec import CacheSettings, InputSpec
from tf_ssl.networks import catalog
from tf_ssl.runs import directory, request
from tf_ssl.runs.config import DataSettings
from tf_ssl.runs.finished import Run
from tf_ssl.serving import metadata
from tf_ssl.training import cluster
from tf_ssl.workflows import evaluate, train, use
from tf_ssl.workflows.protocol_settings import EvaluateConfig

_SHARE_FOR_PRETRAINING = 0.45
_MINUTES_FOR_EXPORT = 0.25


class AutoConfig(CacheSettings, OverwriteSettings, Config):
    """Images, labels and time."""

    data: str = setting(
        "Your images, with labels or without: a folder, a table or tfds:NAME.", required=True
    )
    labeled: str | None = setting(
        "The labelled ones: class subfolders, or a table. By default, those in `data`."
    )
    minutes: float = setting("The time for all of it.", 15.0, low=0.01)
    encoder: str = setting("The network to start from, as for tf_ssl.train.", catalog.STOCK)
    image_size: int | None = setting(
        "Side of its input. On a CPU the default is at most 128; detail costs time.",
        low=4,
        high=4096,
    )
    format: str = setting("Of the export.", "saved_model", choices=metadata.SUFFIXES)
    run_dir: str = setting_of(DataSettings, "run_dir")
    framing: str = setting_of(InputSpec, "framing")
    group_by: str = setting_of(DataSettings, "group_by")
    seed: int = setting_of(DataSettings, "seed")


class Outcome(NamedTuple):
    run_dir: Path
    comparison: dict[str, Any]
    exported: str  # what was, in words


def auto(config: AutoConfig, budget: Budget) -> Outcome:
    labeled = config.labeled or config.data
    metadata.format_of("", config.format)
    source, devices = cluster.open_and_start(
        lambda: sources.open_source(labeled), [config.data, labeled]
    )
    if len(set(source.splits["train"].class_names) - {None}) < 2:
        raise UsageError(
            f"{labeled} has one class or none. Give `labeled` a folder with a subfolder for each "
            "class, or a CSV file of paths and labels."
        )

    given = {name: getattr(config, name) for name in config.given - {"format", "overwrite"}}
    given["minutes"] = round(_SHARE_FOR_PRETRAINING * config.minutes, 4)
    given["held_out"] = splits.SHARE_OF_FEW_LABELS
    if not (asked := request.make(given)).stored:
        given = _published_start(config, sources.typical_side(source), devices.on_gpu) | given
    run_dir, summary = train.train(given | {"run_dir": str(asked.run_dir)}, budget)
    log.info(f"Pretraining: {summary['verdict']}.")

    run, shared = Run.open(run_dir), CacheSettings.pick(config).as_dict()
    if (result := _own_comparison(run, labeled, source)) is None:
        minutes = max(config.minutes - _MINUTES_FOR_EXPORT, 0.01)
        values = {"protocol": "compare", "run_dir": [run_dir], "data": labeled, "minutes": minutes}
        result = evaluate.evaluate(EvaluateConfig.of(values | shared), budget)
    result["is_default"] = run.classifier().folder.name == result["classifier"]
    output = run_dir / f"export{metadata.SUFFIXES[config.format]}"
    try:
        Output(output, config.overwrite, is_folder=config.format == "saved_model")
    except UsageError:
        kept = f"{output} stays as it is. Give `overwrite` to export the winner again."
        return Outcome(run_dir, result, kept)
    shared |= {"format": config.format, "overwrite": config.overwrite}
    values = {"run_dir": run_dir, "output": output, "classifier": result["classifier"]}
    return Outcome(run_dir, result, use.export(use.ExportConfig.of(values | shared)))


def _own_comparison(run: Run, labeled: str, source: Source) -> dict[str, Any] | None:
    """Returns the first comparison on these labels. Later ones are the user's own trials."""
    names = {sources.lasting_name(labeled), getattr(run.config, "labeled", None) or run.config.data}
    labels = set().union(*(map(sources.labels_in, set(source.splits["train"].class_names))))
    for result in directory.read_evaluations(run.path).values():
        is_kept = result.get("classifier") in run.classifiers()
        if result["protocol"] == "compare" and result["data"] in names and is_kept:
            about = run.classifier(result["classifier"]).metadata
            if about.is_multi_label or labels.issuperset(about.class_names):
                return result
    return None


def _published_start(config: AutoConfig, side: int, on_gpu: bool) -> dict[str, Any]:
    """Returns the encoder and its size; or nothing, if it has no weights that can be had."""
    from tf_ssl.networks import pretrained
    from tf_ssl.tasks import defaults

    if not ((spec := catalog.find(config.encoder)) and spec.weights == "published"):
        return {}
    try:
        pretrained.pretrained(config.encoder)
    except pretrained.Unavailable as error:
        if "encoder" in config.given:
            raise
        log.warning(f"Starting from scratch, as the pretrained weights cannot be had. {error}")
        return {}
    size = defaults.image_size(config.encoder, side if on_gpu else min(side, 128), on_gpu)
    return {"encoder": config.encoder, "image_size": size}
