"""Reads a recording as a mono waveform, through libsndfile."""

import math
import re
from typing import BinaryIO

import numpy as np

from tf_ssl.data.spec import LONGEST_SECONDS, SAMPLE_RATE

FORMATS = ("WAV", "FLAC", "Ogg", "MP3")
_SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3")
_SILENCE = 1e-6


def has_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def read(file: BinaryIO) -> np.ndarray:
    """Returns float32 samples at `SAMPLE_RATE`, as the mean of the channels."""
    import soundfile
    from scipy import signal

    try:
        with soundfile.SoundFile(file) as recording:
            rate, stated = recording.samplerate, recording.frames
            if stated > LONGEST_SECONDS * rate:
                raise ValueError(f"longer than the limit of {LONGEST_SECONDS // 60} minutes")
            samples = recording.read(dtype="float32", always_2d=True)
            # libsndfile reads a WAV file that is cut short, and only notes it.
            sizes = re.search(r"data *: (\d+) \(should be (\d+)\)", recording.extra_info)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"no recording, or a damaged one ({error.error_string})") from error
    # A program that writes to a stream cannot know the size, and puts in the largest.
    if len(samples) < 0.9 * stated or (sizes and int(sizes[2]) + 8 < int(sizes[1]) < 2**31 - 2**16):
        raise ValueError("a recording that is cut short")
    mono = samples.mean(axis=1)
    if len(mono) and np.ptp(mono) < 0.01 * np.ptp(samples[:, 0]):  # the channels cancel out
        mono = samples[:, 0]
    mono, common = checked(mono, rate), math.gcd(rate, SAMPLE_RATE)
    return np.float32(signal.resample_poly(mono, SAMPLE_RATE // common, rate // common))  # type: ignore[return-value]


def checked(waveform: np.ndarray, rate: int = SAMPLE_RATE) -> np.ndarray:
    if waveform.ndim != 1 or waveform.dtype.kind != "f" or not np.isfinite(waveform).all():
        raise ValueError("no waveform of finite floats, [samples]")
    if len(waveform) > LONGEST_SECONDS * rate:
        raise ValueError(f"longer than the limit of {LONGEST_SECONDS // 60} minutes")
    if not len(waveform) or np.ptp(waveform) < _SILENCE:
        raise ValueError(f"{'a silent' if len(waveform) else 'an empty'} recording")
    return waveform.astype(np.float32)
