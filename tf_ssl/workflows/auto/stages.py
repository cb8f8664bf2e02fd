"""The stages of `auto`: frozen networks, or pretraining and a comparison; a student; the export."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tf_ssl.core import storage
from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError, full_disk_explained
from tf_ssl.core.messages import log
from tf_ssl.core.outputs import Output
from tf_ssl.data import sources, splits
from tf_ssl.data.decoders import kinds
from tf_ssl.data.listing import LABEL_SEPARATOR, Source
from tf_ssl.data.spec import CacheSettings, InputSpec
from tf_ssl.methods.table import FROZEN
from tf_ssl.networks import catalog
from tf_ssl.report import outcome
from tf_ssl.runs import directory, request
from tf_ssl.runs.finished import METADATA, Run
from tf_ssl.runs.request import Request
from tf_ssl.serving import metadata
from tf_ssl.training import cluster
from tf_ssl.workflows import distill, evaluate, train, use
from tf_ssl.workflows.auto.settings import AutoConfig
from tf_ssl.workflows.protocol_settings import EvaluateConfig

if TYPE_CHECKING:
    from tf_ssl.training.devices import Devices

# The classifier's name, the finding, and what gives the run's encoder if that may be at hand.
Fitted = tuple[str | None, str, Callable[[], Any] | None]

_SHARE_FOR_PRETRAINING = 0.45
_MINUTES_FOR_EXPORT = 0.25
_NOT_OF_THE_RUN = {"format", "overwrite", "max_mb", "to_label"}


class Outcome(NamedTuple):
    run_dir: Path  # of the model to use: the student's, if there is one
    classifier: str | None  # None if the images have no labels yet
    finding: str  # the comparison and the verdict, in words
    written: str  # the export, the report and the labelling page, in words


def auto(config: AutoConfig, budget: Budget) -> Outcome:
    if config.format != "none":
        metadata.format_of("", config.format)
    given = {name: getattr(config, name) for name in config.given - _NOT_OF_THE_RUN}
    minutes = config.minutes_to_fit
    given["minutes"] = round(_SHARE_FOR_PRETRAINING * minutes, 4)
    given["held_out"] = splits.SHARE_OF_FEW_LABELS
    stored = directory.read_config(run_dir := request.run_dir_of(given))
    if is_round := bool(stored and stored["method"] == FROZEN):  # for which these may change
        given = {k: v for k, v in given.items() if k not in ("minutes", "labeled", "data")}
        config = config.replace(labeled=config.labeled or (stored or {}).get("labeled"))
    elif stored and config.max_mb:  # which halves the time of a run that has had its own
        del given["minutes"]
    asked, labeled = request.make(given | {"run_dir": run_dir}), config.labeled or config.data
    source, devices = cluster.open_and_start(
        lambda: sources.open_source(labeled), [config.data, labeled]
    )
    is_multi_label = any(
        LABEL_SEPARATOR in (n or "") for s in source.splits.values() for n in s.class_names
    )
    if is_round and is_multi_label:
        raise UsageError(f"{labeled} has several labels an image. Choose a new `run_dir` for it.")
    is_frozen = is_round or not (stored or config.encoder or is_multi_label)
    has_classes = len(set(source.splits["train"].class_names) - {None}) > 1
    first, fitted = budget.of_minutes(minutes), None
    if is_frozen and (has_classes or not config.labeled):
        fitted = _on_frozen_networks(config, asked, source, devices, first)
    if not (fitted or has_classes):
        raise UsageError(
            f"{labeled} has one class or none. Give `labeled` a folder with a subfolder for each "
            "class, or a CSV file of paths and labels."
        )
    name, finding, encoder = fitted or _by_pretraining(
        config.replace(minutes=minutes), asked, source, devices, first
    )
    done = Outcome(run_dir, name, finding, "")
    if name and config.max_mb:
        done, encoder = _within_size(done, config, budget.of_minutes(config.minutes)), None
    lines = [_export(done, run_dir, config, encoder), *_stale_exports(done, run_dir)]
    lines.append(f"Report: {run_dir / 'report.html'}")
    if (page := run_dir / "label.html").exists():
        lines.append(f"To add the labels that would help most, open {page}")
    return done._replace(written="\n".join(filter(None, lines)))


def _export(done: Outcome, folder: Path, config: AutoConfig, encoder: Any) -> str:
    if not done.classifier or config.format == "none":
        return ""
    output = folder / f"export{metadata.SUFFIXES[config.format]}"
    try:
        Output(output, config.overwrite, is_folder=config.format == "saved_model")
    except UsageError:
        return f"{output} stays as it is. Give `overwrite` to export the winner again."
    log.info("Exporting.")
    model = use.load(Run.open(done.run_dir), _choice(config, done.classifier), encoder=encoder)
    if encoder:  # to check so large a model on real images would take too long
        model.metadata = model.metadata._replace(data="")
    checked = model.export(output, config.format, overwrite=config.overwrite)
    return f"Wrote {model.metadata.description} to {output}\n{checked}"


def _stale_exports(done: Outcome, folder: Path) -> list[str]:
    """Names those that were written before the classifier was."""
    if not done.classifier:
        return []
    made = (Run.open(done.run_dir).classifier(done.classifier).folder / METADATA).stat().st_mtime
    files = {
        each: each / "saved_model.pb" if each.is_dir() else each for each in folder.glob("export*")
    }
    stale = (each for each, file in files.items() if file.exists() and file.stat().st_mtime < made)
    return [f"{each} holds an earlier classifier." for each in stale]


def _within_size(done: Outcome, config: AutoConfig, budget: Budget) -> Outcome:
    """Distils the classifier, unless it is small enough. The same call resumes that too."""
    from tf_ssl.report import reporting
    from tf_ssl.runs import models

    run, student = (
        Run.open(done.run_dir),
        done.run_dir / f"student-{config.max_mb:g}mb-{done.classifier}",
    )
    size = run.summary.get("megabytes") or models.megabytes(
        use.load(run, _choice(config, done.classifier)).network
    )
    if size <= (config.max_mb or 0):
        return done
    values: dict[str, Any] = {"teacher": done.run_dir, "run_dir": student, "max_mb": config.max_mb}
    values |= {"classifier": done.classifier}
    if not directory.read_config(student):
        values |= {"minutes": round(max(budget.left / 60 - _MINUTES_FOR_EXPORT, 0.01), 2)}
    finding = distill.distill(values | CacheSettings.pick(config).as_dict(), Budget())[1]
    reporting.write(run.path, run.summary)  # which shows the student's table
    return Outcome(student, "own", f"{done.finding}\n{finding}", "")


def _on_frozen_networks(
    config: AutoConfig, asked: Request, source: Source, devices: "Devices", budget: Budget
) -> Fitted | None:
    """Returns None if the networks cannot be had."""
    from tf_ssl.networks.published.hub import Unavailable
    from tf_ssl.workflows.auto.frozen import Round

    directory.check_writable(asked.run_dir)
    with storage.claimed(asked.run_dir), full_disk_explained(asked.run_dir):
        if (this := Round(asked, config, source, devices)).is_done:
            log.info(f"{asked.run_dir} is already finished.")
        try:
            network = this.stored_network() if this.is_done else this.run(budget)
        except Unavailable as error:
            if asked.stored or not this.data.class_names:
                raise
            log.warning(f"The usual networks cannot be had, so a smaller one is tried. {error}")
            return None
    name = (run := Run.open(asked.run_dir)).summary["classifier"]
    finding = outcome.verdict_on(run, name and run.classifier(name))
    return name, finding, lambda: network.model


def _by_pretraining(
    config: AutoConfig, asked: Request, source: Source, devices: "Devices", budget: Budget
) -> Fitted:
    given, labeled = asked.given, config.labeled or config.data
    if not asked.stored:
        spec = InputSpec.pick(kinds.settings_for(source, config.channels))
        side = sources.typical_side(source, spec=spec)
        start = _published_start(config, side, devices.on_gpu)
        given = {k: v for k, v in start.items() if k == "encoder" or not spec.is_sound} | given
    run_dir, summary = train.train(given | {"run_dir": str(asked.run_dir)}, budget)
    log.info(f"Pretraining: {summary['verdict']}.")
    if (result := _own_comparison(run := Run.open(run_dir), labeled, source)) is None:
        minutes = max(config.minutes - _MINUTES_FOR_EXPORT, 0.01)
        values = {"protocol": "compare", "run_dir": [run_dir], "data": labeled, "minutes": minutes}
        values |= CacheSettings.pick(config).as_dict()
        result = evaluate.evaluate(EvaluateConfig.of(values), budget)
    result["is_default"] = run.classifier().folder.name == result["classifier"]
    return result["classifier"], outcome.describe_evaluation(result), None


def _choice(config: AutoConfig, classifier: str | None) -> use.LoadConfig:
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
