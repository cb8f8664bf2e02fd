"""Self-supervised image learning on Keras 3 and TensorFlow."""

import os
import sys

from tf_ssl.version import VERSION

__version__ = VERSION

# TensorFlow leaves oneDNN off on AMD processors, and reads this switch once, as it loads.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# `python -m tf_ssl.train` runs this file first, with "-m" as argv[0]. Commands load Keras only
# after their flags are checked, so that --help and mistakes are answered at once.
_starting_command = sys.argv[0] == "-m" and "tf_ssl." in sys.orig_argv[-len(sys.argv)]

if not _starting_command:
    import keras

    from tf_ssl.augment.supervised import Augment
    from tf_ssl.augment.views import View, view_pair
    from tf_ssl.methods.balance import Balance
    from tf_ssl.methods.baselines import DataAugmentation, MultiTask, Supervised
    from tf_ssl.methods.byol import BYOL, TargetEMA
    from tf_ssl.methods.few_shot import MetaOptNet, ProtoNet
    from tf_ssl.methods.simclr import SimCLR
    from tf_ssl.methods.sla import SLA
    from tf_ssl.networks.backbone import backbone
    from tf_ssl.networks.few_shot import conv4, resnet12
    from tf_ssl.networks.pretrained import pretrained
    from tf_ssl.networks.resnet import resnet
    from tf_ssl.optimizers import LARS, SGD, warmup_cosine

    if keras.backend.backend() == "tensorflow":  # these serve `fit`, which needs it
        from tf_ssl.methods.accumulation import Accumulate
        from tf_ssl.methods.resume import Resume

__all__ = [
    "BYOL",
    "LARS",
    "SGD",
    "SLA",
    "Accumulate",
    "Augment",
    "Balance",
    "DataAugmentation",
    "MetaOptNet",
    "MultiTask",
    "ProtoNet",
    "Resume",
    "SimCLR",
    "Supervised",
    "TargetEMA",
    "View",
    "backbone",
    "conv4",
    "pretrained",
    "resnet",
    "resnet12",
    "view_pair",
    "warmup_cosine",
]
