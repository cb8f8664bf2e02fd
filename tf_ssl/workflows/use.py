"""Uses a finished run on new images: to predict, embed, find similar ones, or export."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.core.outputs import Output, OverwriteSettings
from tf_ssl.core.settings import Config, Settings, setting, setting_of
from tf_ssl.data import sources
from tf_ssl.data.spec import CacheSettings, Ranges, ReadingSettings
from tf_ssl.networks import catalog
from tf_ssl.report import outcome
from tf_ssl.runs.config import DataSettings
from tf_ssl.runs.finished import ClassifierChoice, Run
from tf_ssl.serving import metadata
from tf_ssl.training import cluster
from tf_ssl.workflows import distill

if TYPE_CHECKING:
    from tf_ssl.serving.predictor import Embedded

# For each question about similar images, the settings that only it reads.
_QUESTIONS = {"query": ["count"], "duplicates": ["threshold"], "to_label": ["labeled", "seed"]}


class ModelChoice(ClassifierChoice):
    """New classes."""

    support: str | None = setting(
        "A few examples of each class, in class subfolders or a table. A classifier is made from "
        "them at once, with no training. It works with any run."
    )


class LoadConfig(ReadingSettings, ModelChoice, Config):
    """What `tf_ssl.load` takes."""


class VotingSettings(Settings):
    """More passes, for more accuracy."""

    ten_crop: bool = setting("Average over four corner crops, the centre and their mirrors.", False)


class _UseSettings(OverwriteSettings, Config):
    """What to use, and on what."""

    run_dir: str = setting("A finished run.", required=True)
    data: str = setting(
        "An image, a folder of images at any depth, a table or tfds:NAME.", required=True
    )
    output: str = setting("The file or folder to write.", required=True)


class PredictConfig(LoadConfig, VotingSettings, _UseSettings):
    """What to classify."""

    run_dir: list[str] = setting("A finished run, or several for an ensemble.", required=True)  # type: ignore[assignment]
    unsure_below: float | None = setting(
        "A lower probability is marked unsure. The default comes from validation images.",
        low=0, high=1,
    )  # fmt: skip


class _EncoderSettings(ReadingSettings, _UseSettings):
    """Which encoder."""

    run_dir: str = setting("A finished run. Or give `encoder`.")
    encoder: str = setting(f"A pretrained network, such as {catalog.DINOV2}, or a .keras file.")
    image_size: int | None = setting("With `encoder`: the side of its input.", low=4, high=4096)

    def run(self) -> Run | None:
        if bool(self.run_dir) == bool(self.encoder) or (self.run_dir and self.image_size):
            raise UsageError("Give either `run_dir`, or `encoder` with or without `image_size`.")
        return Run.open(self.run_dir) if self.run_dir else None


class EmbedConfig(_EncoderSettings):
    """What else to write."""

    projector: str | None = setting(
        "A folder for TensorBoard's projector, with up to 10,000 of the images."
    )


class SimilarConfig(_EncoderSettings):
    """Give one of `query`, `duplicates` and `to_label`."""

    query: str | None = setting("An image to find look-alikes of, or a folder of such.")
    count: int = setting("Look-alikes for each query.", 10, low=1)
    duplicates: bool = setting("List groups of near-duplicates.", False)
    threshold: float = setting(
        "The similarity from which images are near-duplicates. Lower it to find more.",
        0.9, low=0, high=1,
    )  # fmt: skip
    to_label: int | None = setting("Propose this many images, with a column to fill in.", low=1)
    labeled: str | None = setting("Images that have labels already, to propose unlike ones.")
    seed: int = setting_of(DataSettings, "seed")
    output: str = setting("A CSV file to write, in place of standard output.")

    @property
    def question(self) -> str:
        if len(asked := [name for name in _QUESTIONS if getattr(self, name)]) != 1:
            raise UsageError(str(self.__doc__))
        for question in _QUESTIONS.keys() - asked:
            for name in self.given.intersection(_QUESTIONS[question]):
                raise UsageError(f"`{name}` is read only with `{question}`. Leave it out.")
        return asked[0]


class ExportConfig(CacheSettings, ModelChoice, _UseSettings):
    """What to write."""

    format: str | None = setting(
        "By default, it follows from the suffix .onnx or .tflite, and is otherwise saved_model. "
        "litert and onnx need the extras of those names.",
        choices=metadata.SUFFIXES,
    )
    int8: bool = setting("For litert: 8-bit weights and activations, at a quarter the size.", False)
    embedding: bool = setting("Write the run's encoder even if it has a classifier.", False)
    data: str = setting(
        "Images to check the file on, and to fit int8's ranges to. By default, the model's own."
    )


def load(run: Run, config: LoadConfig, needs_classes: bool = False, encoder: Any = None) -> Any:
    """Returns the run's `Predictor` or `DensePredictor`. Mistakes are found before Keras loads."""
    is_chosen = bool(config.classifier or config.head)
    if run.is_transfer:
        refuse_for_transfer(run, config, ReadingSettings.fields())
    if config.support and is_chosen:
        raise UsageError(
            "`support` makes a classifier of its own. Leave out `classifier` and `head`."
        )
    has_own = not (config.support or run.is_transfer) and (
        needs_classes or is_chosen or run.classifiers()
    )
    stored = run.classifier(config.classifier, config.head) if has_own else None
    support, _ = cluster.open_and_start(
        lambda: config.support and sources.open_source(config.support), [config.support]
    )
    from tf_ssl.runs import models
    from tf_ssl.workflows import few_shot

    reading = ReadingSettings.pick(config)
    model: Any
    if run.is_transfer:
        model = models.transfer_of(run)
    elif support:
        model = few_shot.from_support(run, support, reading)
    else:
        model = models.classifier_of(stored, run, encoder) if stored else models.encoder_of(run)
        if not config.head:
            model.distiller = functools.partial(_student, run, stored and stored.name)
    model.reading, model.verdict = reading, "" if support else outcome.verdict_on(run, stored)
    return model


def _student(run: Run, classifier: str | None, **settings: Any) -> Any:
    own = {"teacher": run.path, "classifier": classifier}
    return load(Run.open(distill.distill(own | settings, Budget())[0]), LoadConfig())


def ensemble(runs: Sequence[Run], config: LoadConfig) -> list[Any]:
    """Returns a classifier of each run."""
    models = [load(run, config, needs_classes=True) for run in runs]
    for run, model in zip(runs, models, strict=True):
        log.info(f"Using {model.metadata.description}, from {config.support or run.path}")
    return models


def load_config_of(config: Config) -> LoadConfig:
    return LoadConfig.of({k: getattr(config, k) for k in config.given & LoadConfig.fields().keys()})


def embed(config: EmbedConfig | SimilarConfig, *others: str) -> "list[Embedded]":
    """Returns the embeddings of `config.data`, and of any other sources."""
    run, names = config.run(), [config.data, *others]
    opened, devices = cluster.open_and_start(lambda: [*map(sources.open_images, names)], names)
    from tf_ssl.runs import models
    from tf_ssl.tasks import initial_encoder

    if run:
        encoder = models.encoder_of(run)
    else:
        encoder = initial_encoder.predictor(
            config.encoder, config.image_size, opened[0], devices.on_gpu
        )
    encoder.reading = ReadingSettings.pick(config)
    return [*map(encoder.embedded, opened)]


def similar(config: SimilarConfig) -> list[tuple[Any, ...]]:
    """Returns rows of (query, path, similarity), of (group, path), or of (path,)."""
    pool, *others = embed(config, *filter(None, (config.query, config.labeled)))
    from tf_ssl.analysis import neighbours

    if config.query:
        found = neighbours.nearest(pool.features, others[0].features, config.count)
        return [
            (query, pool.paths[row], max(cosine, 0))
            for query, rows, cosines in zip(others[0].paths, *found, strict=True)
            for row, cosine in zip(rows, cosines, strict=True)
        ]
    if config.duplicates:
        groups = neighbours.near_duplicates(pool.features, config.threshold)
        log.info(f"{sum(map(len, groups)):,} images are in {len(groups):,} groups.")
        return [(number, pool.paths[row]) for number, rows in enumerate(groups, 1) for row in rows]
    labeled = others[0].features if others else pool.features[:0]
    rows = neighbours.most_useful(pool.features, config.to_label or 0, labeled, config.seed)
    return [(pool.paths[row],) for row in rows]


def export(config: ExportConfig) -> str:
    """Returns what was written, and how it was checked."""
    run = Run.open(config.run_dir, or_transfer=True)
    format = metadata.format_of(config.output, config.format, config.int8)
    output = Output(config.output, config.overwrite, is_folder=format == "saved_model").path
    if run.is_transfer:
        refuse_for_transfer(run, config, ["run_dir", "output", "overwrite", "format"])
        finding = load(run, LoadConfig()).export(output, format, config.overwrite)
        return f"Wrote the {run.config.method} model to {output}\n{finding}"
    for name in config.given & ModelChoice.fields().keys() if config.embedding else ():
        raise UsageError(f"`embedding` writes no classifier. Leave out `{name}`.")
    model = load(run, load_config_of(config))
    if config.embedding and model.encoder:
        model = model.encoder
    model.reading = ReadingSettings.pick(config)
    own = run.config.data if not model.metadata and sources.exists(run.config.data) else None
    options = {"int8": config.int8, "data": config.data or own, "overwrite": config.overwrite}
    what = model.metadata.description if model.metadata else "the encoder"
    return f"Wrote {what} to {output}\n{model.export(output, format, **options)}"


def open_for_prediction(config: PredictConfig) -> list[Run]:
    """Returns the runs of an ensemble, or one transfer."""
    first = Run.open(config.run_dir[0], or_transfer=not config.support)
    if not (first := first if config.support else first.or_its_transfer()).is_transfer:
        return [*map(Run.open, config.run_dir)]
    read = [*_UseSettings.fields(), *Ranges.fields()]
    refuse_for_transfer(
        first, config, read + ["unsure_below"] * (first.config.method == "detection")
    )
    if len(config.run_dir) > 1:
        raise UsageError("Only classifiers form an ensemble. Give one `run_dir`.")
    return [first]


def refuse_for_transfer(run: Run, config: Config, read: Any) -> None:
    for name in config.given.difference(read):
        raise UsageError(f"{run.path} holds a {run.config.method} model. Leave out `{name}`.")
