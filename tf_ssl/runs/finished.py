"""Opens finished runs, and the classifiers that they hold. Loads without Keras."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.data.settings import DIGITS, TABLE, PixelRule
from tf_ssl.errors import UsageError
from tf_ssl.methods.table import TASKS
from tf_ssl.runs import directory, upgrades
from tf_ssl.settings import Settings, setting

CARD = "classifier.json"
INPUT_SETTINGS = ("image_size", "centre_crop", "padding", "decoded_side", *vars(PixelRule()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierChoice(Settings):
    """Which classifier."""

    classifier: str | None = setting(
        "The name of a folder in the run's classifiers/, or own. The default is the latest that "
        "tf_ssl.evaluate kept; only compare replaces a run's own, or an earlier winner.",
        None,
    )
    head: str | None = setting(
        "For SLA. The default is the one that did best on validation images.",
        None, choices=("si", "ag", "sd"),
    )  # fmt: skip


class Run(NamedTuple):
    path: Path
    config: dict[str, Any]
    summary: dict[str, Any]

    @property
    def encoder_file(self) -> str:
        return str(self.path / "encoder.keras")

    @property
    def has_chosen_classifier(self) -> bool:
        """Whether it has one of its own, or the winner of a comparison."""
        folders = self.classifier_folders()
        return any(each == self.path or each.name.startswith("compare-") for each in folders)

    def classifier_folders(self) -> list[Path]:
        """Returns those that are whole, oldest first."""
        folders = [self.path, *directory.in_order(self.path.glob("classifiers/*"))]
        return [folder for folder in folders if (folder / CARD).exists()]


class Card(NamedTuple):
    """All that must be known to use a saved classifier."""

    description: str
    class_names: list[str]
    is_multi_label: bool
    head: str
    calibration: dict[str, Any]  # by head: the temperature, and below what probability it is unsure
    data: str  # that it was trained on
    is_default: bool
    input: dict[str, Any]  # INPUT_SETTINGS
    format_version: int = upgrades.FORMAT_VERSION

    @property
    def temperature(self) -> float:
        return self.calibration[self.head][0]

    @property
    def unsure_below(self) -> float:
        return self.calibration[self.head][1]


class Kept(NamedTuple):
    folder: Path
    card: Card

    @property
    def trained_on_file(self) -> Path:
        return self.folder / directory.TRAINED_ON


def open_run(name: str | Path, or_transfer: bool = False) -> Run:
    path = Path(name).expanduser()
    config, summary = directory.read_config(path), directory.read_summary(path)
    if not (config and summary):
        raise UsageError(
            f"{path} is not a finished run. Give --run_dir a folder that tf_ssl.train has "
            "completed; the same train command resumes one that was stopped."
        )
    if not or_transfer:
        refuse_transfer(path, config)
    return Run(path, config, summary)


def open_transfer(name: str) -> Run | None:
    """Returns the transfer in that folder; or, of a run without a classifier, its only one."""
    run = open_run(name, or_transfer=True)
    if run.config["method"] in TASKS:
        return run
    if run.classifier_folders():
        return None
    ends = sorted(run.path.glob(f"{directory.TRANSFERS}/*/summary.json"))
    runs = [open_run(each.parent, or_transfer=True) for each in ends]
    if len(runs := [each for each in runs if not each.config["random_start"]]) > 1:
        listed = "".join(f"\n  {each.path}" for each in runs)
        raise UsageError(f"{run.path} has several transfers. Give one as --run_dir:{listed}")
    return runs[0] if runs else None


def refuse_transfer(path: Path, config: Mapping[str, Any]) -> None:
    if config["method"] in TASKS:
        raise UsageError(
            f"{path} holds a {config['method']} model, which tf_ssl.predict and tf_ssl.export "
            "take. Give the run that its encoder came from."
        )


def open_classifier(run: Run, choice: ClassifierChoice) -> Kept:
    kept = {
        "own" if folder == run.path else folder.name: Kept(folder, _read_card(folder))
        for folder in run.classifier_folders()
    }
    if not kept:
        raise UsageError(
            f"{run.path} is a {run.config['method']} run, which has no classifier. Fit one: "
            "tf_ssl.evaluate --protocol=compare --data=LABELLED_FOLDER, with this --run_dir. "
            "Or give a few examples of each class as --support."
        )
    defaults = [name for name in kept if kept[name].card.is_default] or list(kept)
    name = choice.classifier or defaults[-1]
    if name not in kept:
        raise UsageError(f"{run.path} has no classifier {name!r}. Choose from {', '.join(kept)}.")
    folder, card = kept[name]
    if choice.head and choice.head not in card.calibration:
        raise UsageError(
            f"In {run.path}, {card.description} has no {choice.head} head. Leave out --head."
        )
    return Kept(folder, card._replace(head=choice.head or card.head))


def open_ensemble(names: list[str], choice: ClassifierChoice) -> list[Kept]:
    first, *others = members = [open_classifier(open_run(name), choice) for name in names]
    for other in others:
        if other.card.class_names != first.card.class_names:
            raise UsageError(
                f"{other.folder} and {first.folder} have different classes. An ensemble needs runs "
                "that were trained on the same ones."
            )
    return members


def lasting_name(source: str) -> str:
    """Returns a name by which a source is found from any working directory."""
    file = table[1] if (table := TABLE.fullmatch(source)) else source
    is_catalog = source.startswith((DIGITS, "tfds:"))
    return source if is_catalog else f"{Path(file).expanduser().absolute()}{source[len(file) :]}"


def _read_card(folder: Path) -> Card:
    card = Card(**{"format_version": 1} | directory.read_json(folder / CARD))
    pairs = {name: tuple(value) for name, value in card.input.items() if isinstance(value, list)}
    return card._replace(input=upgrades.upgraded(card.input | pairs, card.format_version))
