"""The settings of the random views."""

from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import Settings, setting

# One chance for both views, or one for each.
Chance = float | tuple[float, float]


class ViewSettings(Settings):
    """Views. A chance is one number for both views, or two, as in 1.0,0.1."""

    crop_area: float = setting(
        "Smallest share of the image that a crop covers. Raise it when a small part of an image "
        "does not show what it is.",
        0.08, low=0.001, high=1,
    )  # fmt: skip
    crop_ratio: float = setting("Most that a crop is wider than tall, or taller.", 4 / 3, low=1)
    flip: Chance = setting(
        "Chance of a left-right flip. Use 0 for text and digits.", 0.5, low=0, high=1
    )
    turn: Chance = setting(
        "Chance of a turn by 0, 90, 180 or 270 degrees. Use 1 for images without an up.",
        0.0, low=0, high=1,
    )  # fmt: skip
    jitter: Chance = setting(
        "Chance of the next four changes, made in random order.", 0.8, low=0, high=1
    )
    brightness: float = setting("Largest shift, as a share of white.", 0.4, low=0, high=1)
    contrast: float = setting("Contrast is scaled by 1 plus or minus this.", 0.4, low=0, high=1)
    saturation: float = setting("Saturation is scaled by 1 plus or minus this.", 0.2, low=0, high=1)
    hue: float = setting(
        "Largest hue shift, in turns. Lower it when colour tells classes apart.",
        0.1, low=0, high=0.5,
    )  # fmt: skip
    gray: Chance = setting(
        "Chance of dropping colour. Lower it when colour tells classes apart.", 0.2, low=0, high=1
    )
    blur: Chance = setting(
        "Chance of a Gaussian blur. Use 0 for small images.", (1.0, 0.1), low=0, high=1
    )
    solarize: Chance = setting(
        "Chance of inverting the brighter half of the range.", (0.0, 0.2), low=0, high=1
    )
    channel_gain: float = setting(
        "With more than RGB's channels, in place of hue: each is scaled by 1 plus or minus this.",
        0.2, low=0, high=1,
    )  # fmt: skip
    channel_dropout: float = setting(
        "With more than RGB's channels, in place of gray: the chance that each is made flat.",
        0.1, low=0, high=1,
    )  # fmt: skip
    mix: float = setting(
        "For sound: the largest share of another clip to mix in.", 0.0, low=0, high=1
    )
    stretch: float = setting(
        "For sound, in place of the crop: the most that time and pitch are stretched.",
        1.0,
        low=1,
        high=2,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ViewSettings.fields():
            if isinstance(value := getattr(self, name), tuple | list) and len(value) != 2:
                raise UsageError(f"`{name}` takes one number or two. Received: {value}.")

    def chance(self, name: str, view: int) -> float:
        """Returns the chance of step `name` in view 0 or 1."""
        value = getattr(self, name)
        return value[view] if isinstance(value, tuple | list) else value


# The paper's blur wipes out the detail of images up to this side; CIFAR recipes leave it out.
LARGEST_SIDE_WITHOUT_BLUR = 64
DECADES = 8  # of power, from black to white in a spectrogram

WHOLE_IMAGE = {"crop_area": 1.0, "crop_ratio": 1.0}
NO_COLOR_CHANGES = {"jitter": 0.0, "gray": 0.0, "blur": 0.0, "solarize": 0.0}


class AugmentSettings(Settings):
    """Classifiers: what follows the view. Their view changes no colours unless asked to."""

    padding: int = setting("Largest random shift, in pixels; the gap is black.", 4, low=0)
    autoaugment: bool = setting("Apply AutoAugment's CIFAR-10 policy.", False)
    cutout: int = setting("Side of a square to blank out in each image, in pixels.", 0, low=0)


class WindowSettings(Settings):
    """What training shows of an image. Its annotation moves with it."""

    crop_size: int | tuple[int, int] | None = setting(
        "Side of the window, or HEIGHT,WIDTH. By default, as large as the images.", None, low=8
    )
    zoom: tuple[float, float] = setting(
        "Least and most that an image is enlarged, as in 0.5,2.", low=0.1, high=10
    )
    flip: float = setting("Chance of a left-right flip.", 0.5, low=0, high=1)
    color_jitter: float = setting(
        "Strength of the colour changes; 1 is that of BYOL's views.", 0.25, low=0, high=2
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zoom and not (isinstance(self.zoom, tuple | list) and self.zoom[0] <= self.zoom[1]):
            raise UsageError(f"`zoom` takes LEAST,MOST, such as 0.5,2. Received: {self.zoom}.")
