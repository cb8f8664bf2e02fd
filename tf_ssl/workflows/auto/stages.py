"""The settings of `auto`, and its two ways: frozen networks, or pretraining and a comparison."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tf_ssl.core import storage
from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.core.outputs import Output, OverwriteSettings
from tf_ssl.core.settings import Config, setting, setting_of
from tf_ssl.data import sources, splits
from tf_ssl.data.listing import LABEL_SEPARATOR, Source
from tf_ssl.data.spec import CacheSettings, InputSpec
from tf_ssl.methods.table import FROZEN
from tf_ssl.networks import catalog
from tf_ssl.report import outcome
from tf_ssl.runs import directory, request
from tf_ssl.runs.config import DataSettings
from tf_ssl.runs.finished import Run
from tf_ssl.runs.request import Request
from tf_ssl.serving import metadata
from tf_ssl.training import cluster
from tf_ssl.workflows import evaluate, train, use
from tf_ssl.workflows.protocol_settings import EvaluateConfig

if TYPE_CHECKING:
    from tf_ssl.training.devices import Devices

Fitted = tuple[str, str, Any]  # the classifier's name, the finding, and any `Predictor` at hand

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
    encoder: str = setting(
        "Continue pretraining this network with BYOL, and compare classifiers on it. By default, "
        "DINOv2 and a ResNet-50 are used as they are."
    )
    image_size: int | None = setting(
        "Side of the input. On a CPU the default is 192, or at most 128 with an `encoder`.",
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
    classifier: str
    finding: str  # the comparison and the verdict, in words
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
    asked, budget = request.make(given), budget.of_minutes(config.minutes)
    is_multi_label = any(
        LABEL_SEPARATOR in (n or "") for s in source.splits.values() for n in s.class_names
    )
    fitted = None
    if asked.config.method == FROZEN or not (asked.stored or config.encoder or is_multi_label):
        fitted = _on_frozen_networks(config, asked, source, devices, budget)
    name, finding, model = fitted or _by_pretraining(config, asked, source, devices, budget)

    output = asked.run_dir / f"export{metadata.SUFFIXES[config.format]}"
    try:
        Output(output, config.overwrite, is_folder=config.format == "saved_model")
    except UsageError:
        exported = f"{output} stays as it is. Give `overwrite` to export the winner again."
    else:
        log.info("Exporting.")
        model = model or use.load(Run.open(asked.run_dir), _choice(config, name))
        checked = model.export(output, config.format, overwrite=config.overwrite)
        exported = f"Wrote {model.metadata.description} to {output}\n{checked}"
    return Outcome(asked.run_dir, name, finding, exported)


def _on_frozen_networks(
    config: AutoConfig, asked: Request, source: Source, devices: "Devices", budget: Budget
) -> Fitted | None:
    """Returns None if the networks cannot be had."""
    from tf_ssl.networks.published.hub import Unavailable
    from tf_ssl.workflows.auto import frozen

    model = None
    if directory.read_summary(asked.run_dir):
        frozen.read_labels(asked, asked.config, source, devices)
        log.info(f"{asked.run_dir} is already finished.")
    else:
        directory.check_writable(asked.run_dir)
        given = {name: getattr(config, name) for name in sorted(config.given - {"run_dir"})}
        try:
            with storage.claimed(asked.run_dir):
                model = frozen.fit(asked, request.absolute(given), source, devices, budget)
        except Unavailable as error:
            if asked.stored:
                raise
            log.warning(
                f"DINOv2 and ResNet-50 cannot be had, so a smaller network is tried. {error}"
            )
            return None
    run = Run.open(asked.run_dir)
    name = run.summary["classifier"]
    return name, outcome.verdict_on(run, run.classifier(name)), model


def _by_pretraining(
    config: AutoConfig, asked: Request, source: Source, devices: "Devices", budget: Budget
) -> Fitted:
    given, labeled = asked.given, config.labeled or config.data
    if not asked.stored:
        given = _published_start(config, sources.typical_side(source), devices.on_gpu) | given
    run_dir, summary = train.train(given | {"run_dir": str(asked.run_dir)}, budget)
    log.info(f"Pretraining: {summary['verdict']}.")
    if (result := _own_comparison(run := Run.open(run_dir), labeled, source)) is None:
        minutes = max(config.minutes - _MINUTES_FOR_EXPORT, 0.01)
        values = {"protocol": "compare", "run_dir": [run_dir], "data": labeled, "minutes": minutes}
        values |= CacheSettings.pick(config).as_dict()
        result = evaluate.evaluate(EvaluateConfig.of(values), budget)
    result["is_default"] = run.classifier().folder.name == result["classifier"]
    return result["classifier"], outcome.describe_evaluation(result), None


def _choice(config: AutoConfig, classifier: str) -> use.LoadConfig:
    return use.LoadConfig.of(CacheSettings.pick(config).as_dict() | {"classifier": classifier})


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

    encoder = config.encoder or catalog.STOCK
    if not ((spec := catalog.find(encoder)) and spec.weights == "published"):
        return {}
    try:
        pretrained.pretrained(encoder)
    except pretrained.Unavailable as error:
        if "encoder" in config.given:
            raise
        log.warning(f"Starting from scratch, as the pretrained weights cannot be had. {error}")
        return {}
    size = defaults.image_size(encoder, side if on_gpu else min(side, 128), on_gpu)
    return {"encoder": encoder, "image_size": size}
