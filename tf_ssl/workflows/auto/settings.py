"""The settings of `auto`. Loads without Keras."""

from tf_ssl.core.outputs import OverwriteSettings
from tf_ssl.core.settings import Config, setting, setting_of
from tf_ssl.data.spec import CacheSettings, InputSpec
from tf_ssl.runs.config import DataSettings
from tf_ssl.serving import metadata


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
        "Side of the input. By default 256, or 192 if time is short. With an `encoder` on a CPU, "
        "at most 128.",
        low=4,
        high=4096,
    )
    format: str = setting(
        "Of the export. none saves time while you are still labelling.",
        "saved_model", choices=[*metadata.SUFFIXES, "none"],
    )  # fmt: skip
    max_mb: float | None = setting(
        "The largest model that you can ship. A larger one is distilled, in half of the time.",
        low=0.5,
    )
    to_label: int | None = setting(
        "How many images to propose for labelling: by default 20, or 50 if there are no labels.",
        low=1, high=1000,
    )  # fmt: skip
    run_dir: str = setting_of(DataSettings, "run_dir")
    framing: str = setting_of(InputSpec, "framing")
    channels: tuple[int, ...] | None = setting_of(InputSpec, "channels")
    group_by: str = setting_of(DataSettings, "group_by")
    seed: int = setting_of(DataSettings, "seed")

    @property
    def minutes_to_fit(self) -> float:
        """The other half goes to a student, if there may be one."""
        return self.minutes / (2 if self.max_mb else 1)
