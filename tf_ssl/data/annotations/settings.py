"""The settings of reading annotations."""

from tf_ssl.core.settings import Settings, setting


class AnnotationSettings(Settings):
    """Annotations."""

    trainval: bool = setting("Train on the validation split too, where there is a test one.", False)
    train_aug: bool = setting("For VOC 2012: train on SegmentationClassAug/ as well.", False)
    annotated: str = setting(
        "How an image that EXIF turns was annotated, where the sizes do not show it. auto follows "
        "the images where they do, and otherwise takes upright.",
        "auto", choices=("auto", "upright", "stored"),
    )  # fmt: skip


class MaskSettings(Settings):
    """Masks."""

    ignore_label: int = setting(
        "The value of pixels that are neither trained on nor scored; -1 for none. The default is "
        "255, except in masks of black and white alone.",
        low=-1,
    )
    classes: str | None = setting(
        "The names of the values 0, 1, ... with commas between, or their number. By default, each "
        "value in the training masks is a class.",
        None,
    )


class DepthMapSettings(Settings):
    """Depth maps."""

    depth_scale: float = setting("The value of one metre in a 16-bit file.", 1000.0, low=1e-3)
