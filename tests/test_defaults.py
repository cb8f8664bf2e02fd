"""The network and the recipe that a run chooses for its data, its time and its machine."""

import pytest

from tf_ssl.runs.config import config_of
from tf_ssl.tasks import defaults


@pytest.mark.parametrize(
    ("given", "count", "speed", "encoder"),
    [
        ({"method": "byol"}, 1000, 2, "fastnet"),
        ({"method": "byol"}, 999, 2, "resnet8"),
        ({"method": "byol", "image_size": 24}, 1000, 2, "resnet8"),
        ({"method": "byol", "view_size": 12}, 1000, 2, "resnet8"),
        ({"method": "byol", "optimizer": "adamw"}, 1000, 2, "resnet8"),
        ({"method": "byol", "learning_rate": 0.01}, 1000, 2, "resnet8"),
        ({"method": "byol", "minutes": 2}, 1000, 2, "resnet8"),
        ({"method": "simclr"}, 1000, 2, "resnet8"),
        ({"method": "supervised", "minutes": 5}, 50_000, 10, "fastnet"),
        ({"method": "supervised", "minutes": 15}, 50_000, 10, "fastnetx2"),
        ({"method": "supervised", "minutes": 15}, 50_000, 2, "fastnet"),
        ({"method": "supervised", "minutes": 15, "image_size": 64}, 50_000, 10, "fastnet"),
        ({"method": "supervised", "epochs": 500}, 50_000, 10, "fastnet"),
        ({"method": "supervised"}, 50_000, 100, "fastnet"),
        ({"method": "sla", "minutes": 15}, 50_000, 10, "fastnet"),
        ({"method": "sla", "minutes": 60}, 50_000, 10, "fastnetx2"),
        ({"method": "sla", "minutes": 60, "encoder": "resnet20"}, 50_000, 10, "resnet20"),
    ],
)
def test_the_encoder_on_a_cpu(given, count, speed, encoder):
    assert defaults.with_encoder(config_of(given), 32, count, False, speed).encoder == encoder


@pytest.mark.parametrize(
    ("given", "is_fast"), [({}, True), ({"optimizer": "sgd"}, False), ({"learning_rate": 1}, False)]
)
def test_only_runs_with_muon_depart_from_the_papers(given, is_fast):
    given |= {"encoder": "fastnet", "image_size": 32, "batch_size": 64}
    byol = defaults.pretraining(config_of(given | {"method": "byol"}), False, False).method_settings
    assert (byol.whiten_targets, byol.small_views) == ((True, 2) if is_fast else (False, 0))
    sla = defaults.classification(config_of(given | {"method": "sla", "balance": "none"}), False)
    own = sla.method_settings
    assert (own.label_smoothing, own.head_scale) == ((0.2, 0.1) if is_fast else (0, 1))
