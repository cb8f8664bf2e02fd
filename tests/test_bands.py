"""Images of any number of channels."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from helpers import pixels, tiny_encoder, write_images

import tf_ssl
from tf_ssl import embed
from tf_ssl.augment import transforms
from tf_ssl.data import sources
from tf_ssl.data.decoders import kinds
from tf_ssl.data.spec import CacheSettings, InputSpec
from tf_ssl.networks import encoders

GRAY = {"photometric": "minisblack"}
FORMS = {
    "chunky.tif": lambda path, x: tifffile.imwrite(path, x, planarconfig="contig", **GRAY),
    "planar.tif": lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), planarconfig="separate", **GRAY
    ),
    "imagej.tif": lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}
    ),
    "ome.tif": lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), ome=True, metadata={"axes": "CYX"}, **GRAY
    ),
    "pages.tif": lambda path, x: [
        tifffile.imwrite(path, each, append=True) for each in x.transpose(2, 0, 1)
    ],
    "unnamed.tif": lambda path, x: tifffile.imwrite(path, x, **GRAY),
    "last.npy": np.save,
    "first.npy": lambda path, x: np.save(path, x.transpose(2, 0, 1)),
}


def read(folder, size=20, channels=None):
    source = sources.open_source(str(folder))
    spec = InputSpec(image_size=size, channels=channels, **kinds.settings_for(source, channels))
    return sources.decode(source, spec, CacheSettings(cache_gb=0))


def write_bands(folder, count, seed):
    """Only the fifth band, at a hundredth of the others' scale, tells the classes apart."""
    rng = np.random.default_rng(seed)
    for label, name in enumerate("ab"):
        (folder / name).mkdir(parents=True)
        for i in range(count):
            values = rng.integers(0, 3000, (16, 16, 6)) + rng.integers(0, 1000, 6)
            values[..., 4] = rng.integers(0, 30, (16, 16)) + 10 * label
            FORMS["chunky.tif"](folder / name / f"{i}.tif", np.uint16(values))


@pytest.mark.parametrize("count", [2, 4, 16])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_file_gives_each_channel_on_its_own_scale(form, count, tmp_path):
    levels = pixels(3, 20, channels=count)
    levels[:, :2, :2], levels[:, -2:, -2:] = 0, 255
    for i, each in enumerate(levels):
        FORMS[form](tmp_path / f"{i}{form}", np.uint16(100 + each * np.arange(1, count + 1)))
    np.testing.assert_array_equal(read(tmp_path).splits["train"].centres(), levels)
    picked = read(tmp_path, channels=(2, 1)).splits["train"].centres()
    np.testing.assert_array_equal(picked, levels[..., [1, 0]])


def test_a_fourth_band_is_no_alpha_and_an_empty_channel_does_no_harm(tmp_path):
    for i, each in enumerate(pixels(4, 20, channels=4)):
        tifffile.imwrite(tmp_path / f"{i}.tif", each * np.uint16([0, 9, 9, 9]), photometric="rgb")
    found = read(tmp_path).splits["train"].centres()
    assert (found[..., 0].max(), found[..., 3].std() > 60) == (0, True)


def test_no_data_and_hot_pixels_are_left_out_of_the_scale(tmp_path):
    for i, each in enumerate(np.float32(pixels(5, 20, channels=5))):
        each[:9], each[12, 12, 0], each[15, 3] = 300, 1e6, np.nan
        tifffile.imwrite(
            tmp_path / f"{i}.tif",
            each,
            planarconfig="contig",
            extratags=[(42113, "s", 0, "300", True)],
            **GRAY,
        )
    data = read(tmp_path)
    np.testing.assert_allclose(data.spec.channel_ranges, [(0, 255)] * 5, atol=2)
    assert not data.splits["train"].centres()[:, :9].any()


def test_odd_files_are_named_and_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    for i, each in enumerate(pixels(12, 20, channels=5)):
        np.save(tmp_path / f"{i}.npy", each)
    np.save(tmp_path / "fewer.npy", pixels(1, 20, channels=4)[0])
    np.save(tmp_path / "pickle.npy", np.array([[Trap()]]), allow_pickle=True)
    (tmp_path / "short.npy").write_bytes((tmp_path / "0.npy").read_bytes()[:-9])
    write_images(tmp_path, 1)
    reasons = {Path(each["path"]).stem: each["reason"] for each in read(tmp_path).skipped}
    assert reasons.keys() == {"fewer", "pickle", "short", "000"}
    assert reasons["fewer"] == "4 channels, where the others have 5"
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(tf_ssl.UsageError, match="counts from 1"):
        read(tmp_path, channels=(6,))


def test_scales_come_from_the_training_files_and_a_table_finds_arrays_by_their_ids(tmp_path):
    for split, scale in {"test": 1, "train": 100}.items():
        (tmp_path / split).mkdir()
        for i, each in enumerate(pixels(4, 20, channels=5)):
            np.save(tmp_path / split / f"{split}{i}.npy", each * np.float32(scale))
    (tmp_path / "labels.csv").write_text("id,label\ntrain0,a\ntrain1,b\ntrain2,a\n")
    for source, count in {tmp_path: 4, tmp_path / "labels.csv": 3}.items():
        data = read(source)
        assert (len(data.splits["train"]), data.spec.channel_ranges[0][1] > 20_000) == (count, True)


def test_arrays_beside_photos_are_no_images(tmp_path):
    np.save(write_images(tmp_path, 3) / "features.npy", np.ones((9, 9)))
    assert len(read(tmp_path).splits["train"]) == 3


def test_mixing_channels_equals_repeating_the_filters_over_them():
    encoder, images = tiny_encoder(), np.float32(pixels(2, channels=6))
    wide = tiny_encoder(channels=6)
    kernel, *others = encoder.get_weights()
    wide.set_weights([np.tile(kernel, (1, 1, 2, 1)) * 3 / 6, *others])
    np.testing.assert_allclose(encoders.with_channels(encoder, 6)(images), wide(images), atol=1e-5)


def test_views_scale_and_drop_each_channel_by_itself_and_slas_orders_generalise():
    view = tf_ssl.View(
        4,
        crop_area=1,
        crop_ratio=1,
        jitter=1,
        brightness=0,
        contrast=0,
        blur=0,
        channel_dropout=0.25,
    )
    found = view(np.full((400, 4, 4, 7), 50.0)).numpy()[:, 0, 0]
    is_dropped = np.isclose(found, 127.5)
    assert abs(is_dropped.mean() - 0.25) < 0.03
    assert 39.9 < found[~is_dropped].min() < 41 < 59 < found[~is_dropped].max() < 60.1
    assert np.abs(np.corrcoef(is_dropped.T) - np.eye(7)).max() < 0.2
    assert transforms.apply("GBR", np.arange(5.0)[None, None, None]).numpy().ravel().tolist() == [
        1,
        2,
        0,
        4,
        3,
    ]


def test_a_faint_band_is_learned_and_the_export_takes_raw_values(tmp_path):
    write_bands(tmp_path / "data", 40, 0)
    write_bands(tmp_path / "new", 15, 1)
    model = tf_ssl.fit(
        tmp_path / "data", run_dir=tmp_path / "run", method="supervised", steps=60, evaluations=1
    )
    assert model.evaluate(tmp_path / "new")["score"] >= 0.9
    raw = np.array([tifffile.imread(path) for path in sorted(tmp_path.glob("new/*/*"))[::5]])
    raw = raw.repeat(2, axis=1)
    served = tf.saved_model.load(tmp_path / "run" / "saved_model").signatures["serving_default"]
    expected = model.predict(raw).probabilities
    np.testing.assert_allclose(served(images=np.float32(raw))["probabilities"], expected, atol=0.01)
    flags = [f"--run_dir={tmp_path}/run", f"--data={tmp_path}/new", f"--output={tmp_path}/e.npz"]
    assert embed.main([*flags, f"--projector={tmp_path}/board"]) == 0
    assert "channels 1, 2, 3 as red" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.usefixtures("tiny_networks")
def test_auto_sets_all_channels_against_rgb_alone():
    write_bands(Path("data"), 15, 0)
    write_bands(Path("new"), 15, 1)
    model = tf_ssl.fit("data", run_dir="run", image_size=16, format="onnx")
    assert model.evaluate("new")["score"] >= 0.9
    assert "on channels 1, 2, 3 as RGB" in model.verdict
    assert "all 6 channels" in json.loads(Path("run/config.json").read_text())["encoder"]


def test_fit_takes_as_many_channels_as_the_encoder_does():
    model = tf_ssl.BYOL(tiny_encoder(channels=5), hidden_size=8)
    model.compile(keras.optimizers.AdamW())
    assert np.isfinite(model.fit(pixels(8, channels=5), verbose=0).history["loss"]).all()
    with pytest.raises(ValueError, match="takes 5 channels"):
        model.fit(pixels(8), verbose=0)
