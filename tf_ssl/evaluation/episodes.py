"""Few-shot accuracy of frozen features.

Shapes: I images, M transforms, D features, E episodes.
"""

import keras
import numpy as np
import tensorflow as tf

from tf_ssl.augment import transforms as fixed
from tf_ssl.data.sampling import Episode, Episodes
from tf_ssl.data.spec import InputSpec
from tf_ssl.evaluation import solvers
from tf_ssl.evaluation.inference import Batched
from tf_ssl.evaluation.solvers import FewShotHead

_NUMBERS_PER_CHUNK = 2**22


def under_transforms(encoder: keras.Model, head: FewShotHead, spec: InputSpec) -> Batched:
    """Returns a function from images to features [B, M, D]."""
    return Batched(lambda x: fixed.features(encoder, x, head.transforms, spec.shape, False), spec)


def accuracies(
    features_imd: np.ndarray,
    labels: np.ndarray,
    head: FewShotHead,
    episode: Episode,
    count: int,
    seed: int = 0,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Returns the accuracy in each of `count` episodes, which follow from `seed` and the labels."""
    head.check_size(episode.ways * episode.shots, episode.ways)
    drawn = Episodes(seed, labels, episode, episode.size, groups)
    rows_eni = np.array([drawn.rows(i) for i in range(count)]).reshape(count, episode.ways, -1)
    features_imd = np.nan_to_num(features_imd.astype(np.float32), posinf=0, neginf=0)
    pairs = episode.ways * len(head.transforms)
    numbers = max(episode.size * features_imd[0].size, pairs * (pairs * episode.shots) ** 2)
    guesses_enq = []
    for rows in np.array_split(rows_eni, min(count * numbers // _NUMBERS_PER_CHUNK + 1, count)):
        solver = solvers.SOLVERS[head.solver]
        logits = solvers.episode_logits(tf.constant(features_imd[rows]), episode.shots, solver)[1]
        guesses_enq.append(np.argmax(logits, axis=-1))
    return np.mean(np.concatenate(guesses_enq) == np.arange(episode.ways)[:, None], axis=(1, 2))


def interval(accuracies_e: np.ndarray) -> list[float]:
    """Returns the 95% interval of the mean over episodes."""
    margin = 1.96 * accuracies_e.std() / np.sqrt(len(accuracies_e))
    return np.clip(accuracies_e.mean() + np.array([-margin, margin]), 0, 1).tolist()
