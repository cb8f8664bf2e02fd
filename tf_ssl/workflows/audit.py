"""Finds the labels that look wrong."""

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.core.outputs import OverwriteSettings
from tf_ssl.core.settings import Config, setting
from tf_ssl.data import class_splits, sources
from tf_ssl.data.groups import Groups
from tf_ssl.data.listing import LABEL_SEPARATOR
from tf_ssl.data.spec import ReadingSettings
from tf_ssl.runs import directory
from tf_ssl.runs.finished import Run
from tf_ssl.training import cluster


class AuditConfig(ReadingSettings, OverwriteSettings, Config):
    """What to audit."""

    run_dir: str = setting("A finished run, whose encoder is used.", required=True)
    output: str = setting("The CSV file to write.", required=True)
    data: str | None = setting("Labelled images, of every split. By default, those of the run.")


def audit(run: Run, config: AuditConfig) -> list[tuple[str, str, float, str, float]]:
    """Returns each path, its label and the likely one, with their probabilities; worst first."""
    name = config.data or getattr(run.config, "labeled", None) or run.config.data
    source, _ = cluster.open_and_start(lambda: sources.open_source(name), [name])
    names = class_splits.class_names(source)
    if len(names) < 2 or any(LABEL_SEPARATOR in each for each in names):
        raise UsageError(f"An audit needs two or more classes in {name}, and one label an image.")
    from tf_ssl.runs import models
    from tf_ssl.workflows.auto import heads

    if (run.path / directory.TRAINED_ON).exists():
        log.warning("This encoder has learned labels, and hides the wrong ones. Prefer auto's.")
    (encoder := models.encoder_of(run)).reading = ReadingSettings.pick(config)
    data, _, features = encoder.embedded(class_splits.pooled(source, {"train": names}))
    images, names = data.splits["train"], data.class_names
    folds = heads.folds_of(
        images, Groups(run.config.group_by, names, lenient=True), run.config.seed
    )
    if not (names and len(heads.scored_in(folds))):
        raise UsageError(f"{name} has too few images of each class to judge one by the others.")
    kinds = getattr(run.config, "kinds", None) or [(features.shape[1], 1.0)]
    found = heads.suspects(images, features, kinds, folds)
    if left_out := len(images) - len(found.images):
        log.info(f"Not judged, as they are copies or alone in their class: {left_out:,} images")
    own, likely = ([names[i] for i in each] for each in (found.images.labels, found.likely))
    columns = found.images.paths, own, found.own_probability, likely, found.likely_probability
    return list(zip(*columns, strict=True))
