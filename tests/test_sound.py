"""Recordings: decoding, the spectrogram, views and exports."""

from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import soundfile
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import evaluated, pixels, write_images
from scipy import signal

import tf_ssl
from tf_ssl.augment import color, transforms
from tf_ssl.data import sources
from tf_ssl.data.decoders import decoding, kinds, spectrogram
from tf_ssl.data.spec import CacheSettings, InputSpec


def tone(hertz, seconds=0.5, rate=16_000, seed=0):
    times = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(seed).normal(0, 0.01, len(times))
    return np.float32(0.3 * np.sin(2 * np.pi * hertz * times) + noise)


def write_tones(folder, count, seed=0):
    rng = np.random.default_rng(seed)
    for name, hertz in {"low": 300, "high": 2000}.items():
        (folder / name).mkdir(parents=True)
        for i in range(count):
            sound = tone(hertz * rng.uniform(0.7, 1.3), rng.uniform(0.2, 0.5), seed=rng)
            soundfile.write(folder / name / f"{i}.wav", sound, 16_000)
    return folder


def read(folder):
    source = sources.open_source(str(folder))
    spec = InputSpec(image_size=32, **kinds.settings_for(source))
    return sources.decode(source, spec, CacheSettings(cache_gb=0))


def test_the_spectrogram_equals_that_of_numpy():
    def to_mel(hertz):
        return np.where(
            hertz < 1000, hertz * 0.015, 15 + 27 * np.log(hertz / 1000 + 1e-9) / np.log(6.4)
        )

    sound, grid = tone(440) + tone(3000, seed=1), np.linspace(0, 8000, 800_001)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, 200), 400)[::160]
    power = np.abs(np.fft.rfft(frames * signal.windows.hann(400, sym=False))) ** 2
    edges = np.interp(np.linspace(0, to_mel(grid[-1]), 82), to_mel(grid), grid)[:, None]
    low, middle, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.arange(201) * 40
    slopes = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    mel = (slopes.clip(0) * 2 / (high - low)) @ power.T
    expected = 255 * (1 + np.log10(mel / mel.max()).clip(-8) / 8)[::-1]
    found = spectrogram.to_pixels(7 * sound, InputSpec(image_size=80, image_width=8))
    np.testing.assert_allclose(found[..., 0], expected, atol=0.6)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.flac", 96_000, 6), ("a.ogg", 44_100, 2), ("a.mp3", 48_000, 2)],
)
def test_any_format_rate_and_channel_count_gives_the_same_sound(name, rate, channels, tmp_path):
    soundfile.write(tmp_path / name, np.tile(tone(1000, 1, rate)[:, None], channels), rate)
    sound = decoding.read_sound(tmp_path / name)
    assert abs(len(sound) - 16_000) < 900
    assert abs(np.abs(np.fft.rfft(sound, 16_000)).argmax() - 1000) <= 1


def test_the_limit_is_in_seconds_at_any_rate(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(100, 101, 48_000), 48_000)
    assert len(decoding.read_sound(tmp_path / "a.wav")) == 101 * 16_000


@pytest.mark.parametrize("shape", [(8, 40), (32, 20)])
def test_a_classifier_is_trained_on_the_whole_of_an_input_that_is_no_square(shape):
    images = pixels(2, shape, channels=1)
    np.testing.assert_allclose(tf_ssl.Augment(shape, flip=0, padding=0)(images), images, atol=0.01)


def test_bad_recordings_and_stray_images_are_named(tmp_path):
    folder = write_tones(tmp_path, 12) / "low"
    soundfile.write(folder / "silent.wav", np.zeros(999), 8000)
    soundfile.write(folder / "empty.wav", np.zeros(0), 8000)
    soundfile.write(folder / "long.wav", tone(9, 301, 100), 100)
    (folder / "cut.wav").write_bytes((folder / "0.wav").read_bytes()[:2000])
    write_images(folder, 1)
    reasons = {Path(each["path"]).stem: each["reason"] for each in read(tmp_path).skipped}
    words = {
        "silent": "silent",
        "empty": "empty",
        "long": "limit",
        "cut": "cut short",
        "000": "no recording",
    }
    assert {name: word in reasons[name] for name, word in words.items()} == dict.fromkeys(
        reasons, True
    )


def test_without_the_extra_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(kinds, "find_spec", lambda name: None)
    with pytest.raises(tf_ssl.UsageError, match=r"\[audio\]"):
        read(write_tones(tmp_path, 2))


def test_clips_are_mixed_in_power_and_transformed_as_sound():
    levels, shares = (
        np.random.default_rng(0).random((3, 1, 8, 5), np.float32),
        np.float32([0.3, 0, 0.2]),
    )
    power, share = 1e8 ** np.float64(levels), shares[:, None, None, None]
    expected = np.log10((1 - share) * power + share * power[[1, 0, 2]]) / 8
    np.testing.assert_allclose(color.mixed_in_power(levels, shares), expected, atol=1e-4)
    picture = levels[..., None][:, 0]
    np.testing.assert_array_equal(transforms.apply("reversed", picture), picture[:, :, ::-1])
    np.testing.assert_array_equal(transforms.apply("higher", picture)[:, :7], picture[:, 1:])
    np.testing.assert_array_equal(transforms.apply("lower", picture)[:, 1:], picture[:, :7])


def test_every_export_takes_a_waveform_of_any_length_and_answers_as_predict_does(tmp_path):
    data, run = write_tones(tmp_path / "data", 20), tmp_path / "run"
    model = tf_ssl.fit(
        data, run_dir=run, method="sla", steps=40, batch_size=8, image_size=16, evaluations=1
    )
    assert "<audio" in (run / "report.html").read_text()
    for name in ("m.onnx", "m.tflite"):
        model.export(tmp_path / name)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    lite = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    saved = tf.saved_model.load(run / "saved_model").signatures["serving_default"]
    sounds = [tone(300, 0.1), tone(2000, 0.4), np.concatenate([tone(300, 0.7), tone(2000, 1.6)])]
    answers = model.predict(sounds)
    assert answers.labels[:2] == ["low", "high"]
    for sound, expected in zip(sounds, answers.probabilities, strict=True):
        feed = {"waveform": sound[None]}
        for found in (
            session.run(None, feed)[0],
            *(f(**feed)["probabilities"] for f in (lite, saved)),
        ):
            np.testing.assert_allclose(found[0], expected, atol=0.01)


@pytest.mark.usefixtures("tiny_networks")
def test_auto_sets_a_pretrained_network_against_byol_from_scratch(monkeypatch):
    stand_in = keras.Model(image := keras.Input((80, None, 1)), keras.ops.mean(image, (2, 3)) / 99)
    monkeypatch.setattr("tf_ssl.networks.published.hub.load", lambda name: stand_in)
    model = tf_ssl.fit(
        write_tones(Path("pool"), 20),
        write_tones(Path("labelled"), 5, 1),
        0.01,
        "run",
        format="none",
    )
    assert "BYOL from scratch" in model.verdict
    assert "accuracy on recordings like these" in Path("run/report.html").read_text()
    assert model.evaluate(write_tones(Path("new"), 10, 2))["score"] > 0.8
    result = evaluated(
        run_dir=["run"], data="pool", protocol="compare", minutes=0.01, per_class=[9]
    )
    assert any("SLA" in each["name"] for each in result["candidates"])
    page = Path("run/label.html").read_text()
    assert "data:audio/wav" in page
    assert " recordings</h1>" in page
