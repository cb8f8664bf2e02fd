import gc
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import tf_ssl  # noqa: F401  (before TensorFlow, so that this process computes as its children do)

# isort: split
import hypothesis
import keras
import pytest
import tensorflow_datasets as tfds
from helpers import CLASSES, tiny_encoder, write_colours
from transformers_format import write_dinov2

from tf_ssl import train
from tf_ssl.networks import catalog
from tf_ssl.networks.published import hub
from tf_ssl.training import devices

# Logical devices can be made only before TensorFlow first computes.
TWO_REPLICAS = devices.set_up("cpu:2").strategy

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture
def two_replicas():
    return TWO_REPLICAS


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _rare_garbage_collection():
    """Each full collection would walk the millions of objects of every graph traced so far."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def real_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the folder of real images is not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs the train command in this process and returns what it left."""

    def run(*arguments, folder=None):
        folder = folder or tmp_path_factory.mktemp("run")
        status = train.main([f"--run_dir={folder}", "--precision=float32", *arguments])
        return SimpleNamespace(
            folder=folder,
            status=status,
            config=json.loads((folder / "config.json").read_text()),
            summary=json.loads((folder / "summary.json").read_text()),
            metrics=[
                json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()
            ],
        )

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A flag for an encoder that is quick to trace."""
    path = tmp_path_factory.mktemp("encoder") / "tiny.keras"
    keras.utils.set_random_seed(0)
    tiny_encoder().save(path)
    return f"--encoder={path}"


@pytest.fixture
def tfds_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))  # read at import
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path


@pytest.fixture
def tiny_networks(tmp_path, monkeypatch):
    """Stand in for those that `auto` downloads."""

    def load(name):
        keras.utils.set_random_seed(0)
        if name == catalog.DINOV2:
            return real(f"hf:{tmp_path / 'vit'}")
        pixels = keras.Input((None, None, 3))
        maps = keras.layers.Identity(name="stage2_out")(tiny_encoder(None, pooled=False)(pixels))
        return keras.Model(pixels, keras.layers.GlobalAveragePooling2D()(maps))

    real = hub.load
    write_dinov2(tmp_path / "vit")
    monkeypatch.setattr(hub, "load", load)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes with awkward names, in train/ and test/."""
    root = tmp_path_factory.mktemp("colours")
    write_colours(root / "train", 40, 0)
    write_colours(root / "test", 20, 10)
    (root / "train" / CLASSES[0] / "<img src=x onerror=alert(2)>.png").write_text("no image")
    return root


@pytest.fixture(scope="session")
def pretrained_once(run, tiny, colours):
    return run(tiny, f"--data={colours}", "--steps=20").folder


@pytest.fixture
def byol_run(pretrained_once, tmp_path):
    return shutil.copytree(pretrained_once, tmp_path / "run")
