"""What is fast and what is slow on this CPU."""

import functools
import os
from pathlib import Path

import numpy as np
import tensorflow as tf


def fastest_precision() -> str:
    """Without instructions for it, or without oneDNN, bfloat16 is slower than float32."""
    has_bfloat16 = _has_onednn() and _instructions() & {"avx512_bf16", "amx_bf16"}
    return "mixed_bfloat16" if has_bfloat16 else "float32"


def never_alone(images: np.ndarray) -> np.ndarray:
    """Doubles a batch of one where oneDNN would convolve it a hundred times more slowly."""
    is_slow = _has_onednn() and "avx512f" not in _instructions()
    if len(images) == 1 and is_slow and not tf.config.get_visible_devices("GPU"):
        return np.concatenate([images, images])
    return images


def _has_onednn() -> bool:
    return os.environ["TF_ENABLE_ONEDNN_OPTS"].lower() in ("1", "true")


@functools.cache
def _instructions() -> set[str]:
    info = Path("/proc/cpuinfo")
    return set(info.read_text().split()) if info.exists() else set()
