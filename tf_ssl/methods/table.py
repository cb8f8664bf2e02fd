"""What `--method` and `--task` can name, with their own settings. Loads without Keras."""

import dataclasses
from typing import NamedTuple

from tf_ssl.augment.settings import LARGEST_SIDE_WITHOUT_BLUR
from tf_ssl.augment.transform_sets import SETS
from tf_ssl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodSettings(Settings):
    @staticmethod
    def views(size: int) -> dict[str, float]:
        """Returns where the method's views of this side differ from `ViewSettings`."""
        return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimCLRSettings(MethodSettings):
    """SimCLR."""

    projection_size: int = setting("Output width of the projector.", 128, low=2)
    temperature: float = setting("Divides the cosines; 0.1 for ImageNet.", 0.2, low=0.01)

    @staticmethod
    def views(size: int) -> dict[str, float]:
        strength, blur = (0.5, 0.0) if size <= LARGEST_SIDE_WITHOUT_BLUR else (1.0, 0.5)
        amounts = {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2}
        return {name: strength * a for name, a in amounts.items()} | {"blur": blur, "solarize": 0.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierSettings(MethodSettings):
    """Classifiers: supervised, da, mt and sla."""

    cutmix: float = setting("Chance of CutMix in each batch; 0.5 is usual.", 0.0, low=0, high=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformSettings(ClassifierSettings):
    """da, mt and sla."""

    transforms: str = setting(
        f"One of {', '.join(SETS)}; or a list of angles and channel orders, such as 0,90,180GBR. "
        "A step costs as many passes as there are transforms.",
        "rotation",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SLASettings(TransformSettings):
    """SLA."""

    distill: bool = setting("Also train the one-pass sd head; --nodistill turns it off.", True)
    large_loss: bool = setting(
        "Sum the joint loss over transforms instead of averaging it, as for ImageNet.", False
    )
    temperature: float = setting("Softens both sides of the distillation.", 1.0, low=0.01)
    beta: float = setting("Weight of the sd head's own cross-entropy.", 1.0, low=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class MetaOptNetSettings(EpisodeSettings):
    """MetaOptNet."""

    solver: str = setting("The classifier of an episode.", "svm", choices=("svm", "ridge"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSettings(MethodSettings):
    """Dense tasks."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentationSettings(TaskSettings):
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetectionSettings(TaskSettings):
    """Detection."""

    anchors: tuple[float, ...] = setting(
        "WIDTH,HEIGHT,WIDTH,... in pixels at --image_size. By default, fitted to the boxes.", low=1
    )
    box_head: str = setting(
        "conv5 is the paper's: the encoder's last stage on each box, which needs a GPU.",
        "light", choices=("light", "conv5"),
    )  # fmt: skip
    nms: float = setting(
        "Of two boxes of a class with a higher IoU, the weaker goes.", 0.5, low=0, high=1
    )


class Entry(NamedTuple):
    model: str  # "module:class"
    settings: type[MethodSettings]  # passed to the class by name
    needs_labels: bool

    @property
    def has_episodes(self) -> bool:
        return issubclass(self.settings, EpisodeSettings)

    @property
    def recipe(self) -> dict[str, str]:
        """The default optimizer and schedule: the SLA paper's for its methods."""
        if issubclass(self.settings, ClassifierSettings):
            return {"optimizer": "sgd", "schedule": "drops"}
        return {"optimizer": "adamw", "schedule": "cosine"}

    @property
    def is_dense(self) -> bool:
        return issubclass(self.settings, TaskSettings)


METHODS = {
    "byol": Entry("tf_ssl.methods.byol:BYOL", BYOLSettings, False),
    "simclr": Entry("tf_ssl.methods.simclr:SimCLR", SimCLRSettings, False),
    "sla": Entry("tf_ssl.methods.sla:SLA", SLASettings, True),
    "supervised": Entry("tf_ssl.methods.baselines:Supervised", ClassifierSettings, True),
    "da": Entry("tf_ssl.methods.baselines:DataAugmentation", TransformSettings, True),
    "mt": Entry("tf_ssl.methods.baselines:MultiTask", TransformSettings, True),
    "protonet": Entry("tf_ssl.methods.few_shot:ProtoNet", EpisodeSettings, True),
    "metaoptnet": Entry("tf_ssl.methods.few_shot:MetaOptNet", MetaOptNetSettings, True),
}
TASKS = {
    "segmentation": Entry(
        "tf_ssl.methods.dense.segmentation:Segmentation", SegmentationSettings, True
    ),
    "detection": Entry("tf_ssl.methods.dense.detection:Detection", DetectionSettings, True),
    "depth": Entry("tf_ssl.methods.dense.depth:Depth", TaskSettings, True),
}
ENTRIES = METHODS | TASKS  # to a run, a task is one more method
