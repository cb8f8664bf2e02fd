"""The settings of a search. Loads without Keras."""

import dataclasses

from tf_ssl.data.settings import DIGITS
from tf_ssl.methods.table import METHODS
from tf_ssl.outputs import OverwriteSettings
from tf_ssl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneSettings(OverwriteSettings):
    """The search."""

    data: str = setting("Your images, with labels or without, as for tf_ssl.train.", DIGITS)
    labeled: str | None = setting("A few labelled ones, if --data has no labels.", None)
    output: str = setting(
        "The flag file to write. The trials are kept beside it, under its name and .trials."
    )
    minutes: float = setting(
        "The time for all trials, earlier ones included. Raise it to search on.", 20.0, low=0.01
    )
    steps: int | None = setting(
        "Length of one trial. By default, as much as lets about 20 fit into --minutes.", None, low=2
    )
    score: str | None = setting(
        "Ranks the trials. The default is labels if there are enough, and otherwise rank.",
        None, choices=("labels", "rank"),
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialSettings(Settings):
    """The trials. Each flag is as for tf_ssl.train, and so is its default."""

    method: str = setting(
        "How to learn.", "byol", choices=[k for k, v in METHODS.items() if not v.needs_labels]
    )
    encoder: str = setting("The network, new or trained.")
    image_size: int = setting("Side of its input.", low=4, high=4096)
    view_size: int = setting("Side of the training views.", low=4, high=4096)
    batch_size: int = setting("Images per step.", low=2)
    group_by: str = setting("Images that belong together.", "auto")
    devices: str = setting("Where to train.", "auto")
    seed: int = setting("Fixes splits, weights and the search.", 0, low=0, high=2**31 - 1)
