"""What is fast and what is slow on this CPU."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import tensorflow as tf


def fastest_precision() -> str:
    """Without instructions for it, or without oneDNN, bfloat16 is slower than float32."""
    has_bfloat16 = _has_onednn() and _instructions() & {"avx512_bf16", "amx_bf16"}
    return "mixed_bfloat16" if has_bfloat16 else "float32"


def relative_speed() -> float:
    """Guesses how many AVX2 cores this CPU is worth. Unlike a timing, the guess repeats."""
    per_core = 5 if fastest_precision() != "float32" else 2.5 if "avx512f" in _instructions() else 1
    return per_core * joblib.cpu_count()


def pad_lone_image(apply: Callable[[np.ndarray], Any], images: np.ndarray) -> Any:
    """Returns `apply(images)` as arrays.

    A batch of one is doubled for it where oneDNN would convolve that a hundred times more slowly.
    """
    is_slow = _has_onednn() and "avx512f" not in _instructions()
    doubles = len(images) == 1 and is_slow and not tf.config.get_visible_devices("GPU")
    outputs = apply(np.concatenate([images, images]) if doubles else images)
    return tf.nest.map_structure(lambda each: np.asarray(each)[: len(images)], outputs)


def _has_onednn() -> bool:
    return os.environ["TF_ENABLE_ONEDNN_OPTS"].lower() in ("1", "true")


@functools.cache
def _instructions() -> set[str]:
    info = Path("/proc/cpuinfo")
    return set(info.read_text().split()) if info.exists() else set()
