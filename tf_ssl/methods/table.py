"""What `method` and `task` can name, with their own settings. Loads without Keras."""

from typing import NamedTuple

from tf_ssl.augment.settings import LARGEST_SIDE_WITHOUT_BLUR
from tf_ssl.augment.transform_sets import SETS
from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import Settings, setting
from tf_ssl.data.sampling import Episode


class MethodSettings(Settings):
    @staticmethod
    def views(size: int) -> dict[str, float]:
        """Returns where the method's views of this side differ from `ViewSettings`."""
        return {}


class BYOLSettings(MethodSettings):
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
    whiten_targets: bool = setting(
        "Decorrelate the target's projections over each batch. The paper does not, but a short run "
        "learns much sooner with it.",
        False,
    )
    small_views: int = setting(
        "Further views of each image, at 0.6 of the side (multi-crop). The paper has none, but a "
        "short run learns sooner with two.",
        0, low=0, high=6,
    )  # fmt: skip


class SimCLRSettings(MethodSettings):
    """SimCLR."""

    projection_size: int = setting("Output width of the projector.", 128, low=2)
    temperature: float = setting("Divides the cosines; 0.1 for ImageNet.", 0.2, low=0.01)

    @staticmethod
    def views(size: int) -> dict[str, float]:
        strength, blur = (0.5, 0.0) if size <= LARGEST_SIDE_WITHOUT_BLUR else (1.0, 0.5)
        amounts = {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2}
        return {name: strength * a for name, a in amounts.items()} | {"blur": blur, "solarize": 0.0}


class ClassifierSettings(MethodSettings):
    """Classifiers: supervised, da, mt and sla."""

    cutmix: float = setting("Chance of CutMix in each batch; 0.5 is usual.", 0.0, low=0, high=1)
    label_smoothing: float = setting(
        "Share of a target that is spread over all labels.", 0.0, low=0, high=0.5
    )
    head_scale: float = setting(
        "Size of a head's first weights, as a share of Keras's usual.", 1.0, low=0.001, high=1
    )


class TransformSettings(ClassifierSettings):
    """da, mt and sla."""

    transforms: str = setting(
        f"One of {', '.join(SETS)}; or a list of angles and channel orders, such as 0,90,180GBR. "
        "A step costs as many passes as there are transforms.",
        "rotation",
    )


class SLASettings(TransformSettings):
    """SLA."""

    distill: bool = setting("Also train the one-pass sd head; `distill=False` turns it off.", True)
    large_loss: bool = setting(
        "Sum the joint loss over transforms instead of averaging it, as for ImageNet.", False
    )
    temperature: float = setting("Softens both sides of the distillation.", 1.0, low=0.01)
    beta: float = setting("Weight of the sd head's own cross-entropy.", 1.0, low=0)


class EpisodeSettings(MethodSettings):
    """Few-shot methods: protonet and metaoptnet."""

    ways: int = setting("Classes in an episode.", 5, low=2)
    shots: int = setting("Examples of each class that an episode learns from.", 5, low=1)
    queries: int = setting("Images of each class that it is then scored on.", 6, low=1)
    transforms: str = setting(
        "As for sla. rotation gives episodes SLA's joint labels, at four times the cost.", "0"
    )
    label_smoothing: float = setting(
        "Share of a target given to wrong labels.", 0.0, low=0, high=0.5
    )
    initial_scale: float = setting(
        "Where the learned factor of the logits starts; with adamw, 20 for ridge and 10 for svm.",
        1.0,
        low=1e-3,
    )

    @property
    def episode(self) -> Episode:
        return Episode(self.ways, self.shots, self.queries)


class MetaOptNetSettings(EpisodeSettings):
    """MetaOptNet."""

    solver: str = setting("The classifier of an episode.", "svm", choices=("svm", "ridge"))


class DistillSettings(MethodSettings):
    """distill."""

    hidden_size: int = setting("Hidden width of the predictor.", 512, low=1)


class SegmentationSettings(MethodSettings):
    """Segmentation."""

    output_stride: int = setting(
        "Pixels between two features. 8 finds thinner things, at three times the cost.",
        16, choices=(4, 8, 16, 32),
    )  # fmt: skip
    favour_rare: float = setting(
        "A class's pixels weigh one over this power of its share. The paper has 0, with which a "
        "short run gives small classes up.",
        0.5, low=0, high=1,
    )  # fmt: skip


class DetectionSettings(MethodSettings):
    """Detection."""

    anchors: tuple[float, ...] = setting(
        "WIDTH,HEIGHT,WIDTH,... in pixels at `image_size`. By default, fitted to the boxes.", low=1
    )
    box_head: str = setting(
        "conv5 is the paper's: the encoder's last stage on each box, which needs a GPU.",
        "light", choices=("light", "conv5"),
    )  # fmt: skip
    nms: float = setting(
        "Of two boxes of a class with a higher IoU, the weaker goes.", 0.5, low=0, high=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.anchors or ()) % 2:
            raise UsageError("`anchors` takes a width and a height for each, so an even number.")


class Entry(NamedTuple):
    model: str  # "module:class"
    settings: type[MethodSettings]  # passed to the class by name
    family: str  # "pretraining", "classification", "few_shot", "distillation" or "dense"

    @property
    def recipe(self) -> dict[str, str]:
        """The default optimizer and schedule: the SLA paper's for its methods."""
        if self.family == "classification":
            return {"optimizer": "sgd", "schedule": "drops"}
        return {"optimizer": "adamw", "schedule": "cosine"}


_IN, _DENSE = "tf_ssl.methods.", "tf_ssl.methods.dense."
METHODS = {
    "byol": Entry(_IN + "byol:BYOL", BYOLSettings, "pretraining"),
    "simclr": Entry(_IN + "simclr:SimCLR", SimCLRSettings, "pretraining"),
    "sla": Entry(_IN + "sla:SLA", SLASettings, "classification"),
    "supervised": Entry(_IN + "baselines:Supervised", ClassifierSettings, "classification"),
    "da": Entry(_IN + "baselines:DataAugmentation", TransformSettings, "classification"),
    "mt": Entry(_IN + "baselines:MultiTask", TransformSettings, "classification"),
    "protonet": Entry(_IN + "few_shot:ProtoNet", EpisodeSettings, "few_shot"),
    "metaoptnet": Entry(_IN + "few_shot:MetaOptNet", MetaOptNetSettings, "few_shot"),
    "distill": Entry(_IN + "distill:Distill", DistillSettings, "distillation"),
}
TASKS = {
    "segmentation": Entry(_DENSE + "segmentation:Segmentation", SegmentationSettings, "dense"),
    "detection": Entry(_DENSE + "detection:Detection", DetectionSettings, "dense"),
    "depth": Entry(_DENSE + "depth:Depth", MethodSettings, "dense"),
}
FROZEN = "frozen"  # the method of a run that `auto` made of pretrained networks, with no training
ENTRIES = METHODS | TASKS  # to a run, a dense task is one more method
ENTRIES[FROZEN] = Entry(_IN + "baselines:Supervised", MethodSettings, FROZEN)
