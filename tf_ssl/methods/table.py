"""The methods that `--method` can name, with their own settings. Loads without Keras."""

import dataclasses
from typing import NamedTuple

from tf_ssl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class BYOLSettings(Settings):
    """BYOL."""

    hidden_size: int = setting(
        "Hidden width of the projector and predictor. Small encoders train faster with less.",
        4096, low=1,
    )  # fmt: skip
    projection_size: int = setting("Output width of the projector and predictor.", 256, low=2)
    target_decay: float = setting(
        "Share of the target network kept per step; rises to 1 over the run. Lower it for short "
        "runs, where the target lags far behind; raise it if the features collapse.",
        0.99, low=0, high=1,
    )  # fmt: skip


class Entry(NamedTuple):
    model: str  # "module:class"
    settings: type[Settings]  # passed to the class by name


METHODS = {
    "byol": Entry("tf_ssl.methods.byol:BYOL", BYOLSettings),
}
