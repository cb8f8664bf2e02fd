"""Self-supervised image learning on Keras 3 and TensorFlow."""

import os
import sys
from pathlib import Path

from tf_ssl.version import VERSION

__version__ = VERSION

# TensorFlow leaves oneDNN off on AMD processors, and reads this switch once, as it loads.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Commands load Keras only after their flags are checked, so that help and mistakes come at once.
# `python -m tf_ssl.train` runs this file first, with "-m" as argv[0].
_program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else Path(sys.argv[0]).name
_starting_command = _program.removeprefix("-m").partition(".")[0] == "tf_ssl"

if not _starting_command:
    import keras

    from tf_ssl.api import fit, load
    from tf_ssl.augment.supervised import Augment
    from tf_ssl.augment.views import View, view_pair
    from tf_ssl.core.errors import UsageError
    from tf_ssl.data.spec import InputSpec
    from tf_ssl.methods.balance import Balance
    from tf_ssl.methods.baselines import DataAugmentation, MultiTask, Supervised
    from tf_ssl.methods.byol import BYOL, TargetEMA
    from tf_ssl.methods.classifier import Classifier
    from tf_ssl.methods.distill import Distill
    from tf_ssl.methods.few_shot import MetaOptNet, ProtoNet
    from tf_ssl.methods.method import Method
    from tf_ssl.methods.simclr import SimCLR
    from tf_ssl.methods.sla import SLA
    from tf_ssl.methods.two_views import TwoViews
    from tf_ssl.networks.feature_maps import backbone
    from tf_ssl.networks.few_shot import conv4, resnet12
    from tf_ssl.networks.pretrained import pretrained
    from tf_ssl.networks.resnet import resnet
    from tf_ssl.optimizers import LARS, SGD, Muon, warmup_cosine

    if keras.backend.backend() == "tensorflow":  # these need it
        from tf_ssl.serving.answers import Predictions
        from tf_ssl.serving.predictor import Predictor
        from tf_ssl.training.accumulation import Accumulate
        from tf_ssl.training.resume import Resume

__all__ = [
    "BYOL",
    "LARS",
    "SGD",
    "SLA",
    "Accumulate",
    "Augment",
    "Balance",
    "Classifier",
    "DataAugmentation",
    "Distill",
    "InputSpec",
    "MetaOptNet",
    "Method",
    "MultiTask",
    "Muon",
    "Predictions",
    "Predictor",
    "ProtoNet",
    "Resume",
    "SimCLR",
    "Supervised",
    "TargetEMA",
    "TwoViews",
    "UsageError",
    "View",
    "backbone",
    "conv4",
    "fit",
    "load",
    "pretrained",
    "resnet",
    "resnet12",
    "view_pair",
    "warmup_cosine",
]
