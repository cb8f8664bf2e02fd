"""The settings of each protocol. Loads without Keras."""

from collections.abc import Collection, Mapping
from typing import Any

from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import Config, Settings, setting, setting_of
from tf_ssl.data import class_splits
from tf_ssl.data.spec import ReadingSettings
from tf_ssl.networks import catalog
from tf_ssl.runs.config import TrainingSettings, check_devices
from tf_ssl.runs.finished import ClassifierChoice
from tf_ssl.workflows.use import VotingSettings

_ALTERNATIVES = (("per_class", "label_fraction"), ("epochs", "steps"))


class GroupSettings(Settings):
    """Images that belong together."""

    group_by: str | None = setting("As for tf_ssl.train. By default, as in the run.", None)


class DrawSettings(GroupSettings):
    """Every protocol but accuracy."""

    seed: int | None = setting(
        "Fixes the splits and the training. By default, the run's.", None, low=0, high=2**31 - 1
    )
    devices: str = setting_of(TrainingSettings, "devices")


class LabelSettings(DrawSettings):
    """The labels, for the protocols that fit a classifier."""

    per_class: tuple[int, ...] = setting(
        "Train on this many images of each class. compare takes several, as in 1,10,100.", (), low=1
    )
    label_fraction: float | None = setting(
        "Train on this share of each class, such as 0.01.", None, low=1e-6, high=1
    )
    balance: str | None = setting(
        "With weights, all classes count alike in training and in the headline score. That is the "
        "default if one has over three times the images of another.",
        None, choices=("none", "weights"),
    )  # fmt: skip
    held_out: float | None = setting(
        "Share of each class to hold out for a split that the data lacks: 0.2, or 0.3 in compare.",
        None, low=0.001, high=0.9,
    )  # fmt: skip


class KNNSettings(Settings):
    """knn."""

    k: int | None = setting(
        "Neighbours that vote: by default 200, or the size of a typical class.", None, low=1
    )
    temperature: float = setting("A vote weighs exp(cosine / temperature).", 0.1, low=0.001)


class RefitSettings(Settings):
    """logistic and finetune."""

    refit: bool = setting(
        "With the chosen settings, train again on the training and validation images.", False
    )


class DescentSettings(Settings):
    """linear and finetune. Every combination of the lists is tried on validation images."""

    learning_rates: tuple[float, ...] = setting(
        "Peaks of the cosine: SGD's at a batch of 256, or with `gentle`, Adam's.", (), low=0
    )
    epochs: tuple[float, ...] = setting("Lengths, in passes over the labels.", (), low=0.001)
    steps: int | None = setting("The length, in steps.", None, low=1)
    batch_size: int | None = setting("Images per step.", None, low=2)
    crop_area: float | None = setting(
        "Smallest share of the image that a random crop covers; 0.08 in the paper.",
        None, low=0.001, high=1,
    )  # fmt: skip


class LinearSettings(Settings):
    """linear."""

    views: int = setting(
        "Augmented passes over the images whose features are kept and used in turn. With 0, as in "
        "the paper, every epoch runs the encoder.",
        3, low=0,
    )  # fmt: skip


class FinetuneSettings(Settings):
    """finetune."""

    sla: bool = setting("Fine-tune with SLA's rotations.", False)
    weight_decays: tuple[float, ...] = setting(
        "With `gentle=False`. Each is divided by the learning rate, as in the paper.", (0.0,), low=0
    )
    gentle: bool = setting(
        "Start from a linear probe, keep batch norm as it is, and let the encoder learn by Adam at "
        "a tenth of the rate. `gentle=False` is the paper's way: a new head, and Nesterov SGD.",
        True,
    )


class CompareSettings(Settings):
    """compare."""

    minutes: float = setting("The time for all of it. Training is cut to fit.", 10.0, low=0.01)
    stock: str = setting(
        "The pretrained network to compare with, in any form that `encoder` takes, or none. A run "
        "that started from a published network is compared with that.",
        catalog.STOCK,
    )
    stock_size: int | None = setting("Side of the stock network's input.", None, low=16, high=4096)
    most_scored: int = setting(
        "Limit on test images; half as many validation ones are used.", 2000, low=2
    )


class FewShotSettings(DrawSettings):
    """fewshot."""

    ways: int = setting("Classes in an episode.", 5, low=2)
    shots: int = setting("Examples of each class.", 5, low=1)
    queries: int = setting("Images of each class that are scored.", 15, low=1, high=1000)
    episodes: int = setting("How many episodes.", 1000, low=2, high=100_000)
    class_split: str | None = setting(
        "Score on the test classes of this split of CIFAR-100. By default, on the data's "
        "own held-out classes, or else on all.",
        None, choices=class_splits.STANDARD,
    )  # fmt: skip


PROTOCOLS: dict[str, list[type[Settings]]] = {
    "accuracy": [GroupSettings, ClassifierChoice, VotingSettings],
    "knn": [LabelSettings, KNNSettings],
    "logistic": [LabelSettings, RefitSettings],
    "linear": [LabelSettings, DescentSettings, LinearSettings],
    "finetune": [LabelSettings, DescentSettings, FinetuneSettings, RefitSettings],
    "compare": [LabelSettings, CompareSettings],
    "fewshot": [FewShotSettings],
}


class EvaluateSettings(Settings):
    """What to score."""

    run_dir: list[str] = setting(
        "A finished run; with accuracy, several are an ensemble.", required=True
    )
    data: str = setting(
        "Class subfolders, a CSV file of paths and labels, or tfds:NAME.", required=True
    )
    protocol: str | None = setting(
        "The default is accuracy for a run that has a classifier, fewshot for one that "
        "learned from episodes, and otherwise knn.",
        None, choices=PROTOCOLS,
    )  # fmt: skip
    metric: str | None = setting(
        "Heads the result, and chooses settings. The default is top1, or map for several labels.",
        None, choices=("top1", "top5", "mean_per_class", "map"),
    )  # fmt: skip
    json: bool = setting("Print the result as one JSON object.", False)


class EvaluateConfig(
    ReadingSettings,
    FewShotSettings,
    CompareSettings,
    FinetuneSettings,
    LinearSettings,
    DescentSettings,
    RefitSettings,
    KNNSettings,
    LabelSettings,
    VotingSettings,
    ClassifierChoice,
    EvaluateSettings,
    Config,
):
    """The settings of every protocol."""

    def check_for(self, protocol: str) -> None:
        groups: Any = [EvaluateSettings, ReadingSettings, *PROTOCOLS[protocol]]
        read = {name for group in groups for name in group.fields()}
        read -= {"metric"} if protocol == "fewshot" else set()
        for name in sorted(self.given - read):
            raise UsageError(f"`protocol={protocol}` does not use `{name}`. Leave it out.")
        for one, other in filter(self.given.issuperset, _ALTERNATIVES):
            raise UsageError(f"`{one}` and `{other}` set the same thing. Give only one.")
        if "weight_decays" in self.given and self.gentle:
            raise UsageError(
                "`weight_decays` is read only with `gentle=False`. Give both or neither."
            )
        if len(self.per_class) > 1 and protocol != "compare":
            raise UsageError(f"`protocol={protocol}` takes one `per_class`.")
        if len(self.run_dir) > 1 and protocol != "accuracy":
            raise UsageError(f"`protocol={protocol}` takes one `run_dir`.")
        check_devices(self.devices)


def without_overridden(values: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """Drops the settings of a flag file that the flags `typed` after it replace."""
    pairs = [*_ALTERNATIVES, *(pair[::-1] for pair in _ALTERNATIVES)]
    dropped = {one for one, other in pairs if other in typed and one not in typed}
    return {name: value for name, value in values.items() if name not in dropped}
