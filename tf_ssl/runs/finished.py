"""Opens finished runs, and the classifiers that they hold. Loads without Keras."""

from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import Settings, setting
from tf_ssl.data.spec import InputSpec
from tf_ssl.runs import directory, upgrades
from tf_ssl.runs.config import DenseConfig, RunConfig, config_of
from tf_ssl.serving.metadata import Metadata

METADATA, MODEL = "classifier.json", "model.keras"


class ClassifierChoice(Settings):
    """Which classifier."""

    classifier: str | None = setting(
        "The name of a folder in the run's classifiers/, or own. The default is the latest that "
        "an evaluation kept; only compare replaces a run's own, or an earlier winner."
    )
    head: str | None = setting(
        "For SLA. The default is the one that did best on validation images.",
        choices=("si", "ag", "sd"),
    )


class StoredClassifier(NamedTuple):
    folder: Path
    metadata: Metadata
    input: InputSpec
    is_default: bool

    @property
    def name(self) -> str:
        return self.folder.name if self.folder.parent.name == "classifiers" else "own"

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = directory.read_json(folder / METADATA)
        spec = upgrades.upgraded(stored["input"], stored.get("format_version", 1))
        names = [name for name in Metadata._fields if name != "padding"]
        metadata = Metadata(**{name: stored[name] for name in names}, padding=spec["padding"])
        return cls(folder, metadata, InputSpec.pick(spec), stored["is_default"])

    def write(self) -> None:
        """This file comes last, and marks the folder as whole."""
        stored = self.metadata._asdict() | {"is_default": self.is_default}
        stored["input"] = self.input.as_dict() | {"padding": stored.pop("padding")}
        stored["format_version"] = upgrades.FORMAT_VERSION
        directory.write_json(self.folder / METADATA, stored)


class Run(NamedTuple):
    path: Path
    config: RunConfig
    class_names: list[str]
    summary: dict[str, Any]

    @classmethod
    def open(cls, name: str | Path, or_transfer: bool = False) -> Self:
        path = Path(name).expanduser()
        stored, summary = directory.read_config(path), directory.read_summary(path)
        if not (stored and summary):
            raise UsageError(
                f"{path} is not a finished run. Give `run_dir` a folder in which training has "
                "ended; the same call or command resumes a run that was stopped."
            )
        if not or_transfer:
            directory.refuse_transfer(path, stored)
        return cls(path, config_of(stored), stored["class_names"], summary)

    @property
    def encoder_file(self) -> str:
        return str(self.path / directory.ENCODER)

    @property
    def is_transfer(self) -> bool:
        return self.config.entry.family == "dense"

    @property
    def has_chosen_classifier(self) -> bool:
        """Whether it has one of its own, or the winner of a comparison."""
        return any(name.startswith(("own", "auto-", "compare-")) for name in self.classifiers())

    def classifiers(self) -> dict[str, Path]:
        """Returns the folders of those that are whole, by name and oldest first."""
        fitted = directory.in_order(self.path.glob("classifiers/*"))
        folders = {"own": self.path} | {folder.name: folder for folder in fitted}
        return {name: folder for name, folder in folders.items() if (folder / METADATA).exists()}

    def classifier(self, name: str | None = None, head: str | None = None) -> StoredClassifier:
        kept = {name: StoredClassifier.read(folder) for name, folder in self.classifiers().items()}
        if not kept:
            raise UsageError(
                f"{self.path} is a {self.config.method} run, which has no classifier. Fit one with "
                "tf_ssl.evaluate and `protocol=compare`, or give a few examples of each class as "
                "`support`."
            )
        name = name or ([each for each in kept if kept[each].is_default] or list(kept))[-1]
        if name not in kept:
            raise UsageError(
                f"{self.path} has no classifier {name!r}. Choose from {', '.join(kept)}."
            )
        metadata = kept[name].metadata
        if head and head not in metadata.calibration:
            raise UsageError(
                f"In {self.path}, {metadata.description} has no {head} head. Leave out `head`."
            )
        return kept[name]._replace(metadata=metadata._replace(head=head or metadata.head))

    def or_its_transfer(self) -> "Run":
        """A run without a classifier predicts by its transfer, if it has just one."""
        ends = sorted(self.path.glob(f"{directory.TRANSFERS}/*/summary.json"))
        runs = [] if self.classifiers() else [Run.open(end.parent, True) for end in ends]
        runs = [each for each in runs if not cast(DenseConfig, each.config).random_start]
        if len(runs) > 1:
            listed = "".join(f"\n  {each.path}" for each in runs)
            raise UsageError(f"{self.path} has several transfers. Give one as `run_dir`:{listed}")
        return runs[0] if runs else self
