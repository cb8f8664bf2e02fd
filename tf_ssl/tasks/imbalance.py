"""Classes of unequal size: making a long tail, and deciding what to do about one."""

from collections.abc import Sequence

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, names_text
from tf_ssl.data import sampling, splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.splits import Splits

_SKEWED = 3  # times as many images in the largest class as in the smallest


def long_tailed(parts: Splits, pool: Dataset, names: list[str], ratio: float, seed: int) -> Splits:
    """Thins out the training images; the first class keeps the most.

    Where a class of the standard size needs them, held-out images of `pool` are taken back.
    """
    counts = np.bincount(pool.labels, minlength=len(names))
    sizes = sampling.long_tail(counts.max(), len(names), ratio)
    if len(short := np.flatnonzero(2 * counts < sizes)):
        raise UsageError(
            f"`imbalance={ratio:g}` needs {sizes[short[0]]:,} images of {names[short[0]]!r}, which "
            f"has {counts[short[0]]:,}. It is for classes of about equal size; leave it out."
        )
    kept = splits.per_class(parts.train, sizes[parts.train.labels], seed)
    spare = pool[~np.isin(pool.rows, parts.train.rows)]
    lacking = sizes - np.bincount(kept.labels, minlength=len(names))
    taken_back = splits.per_class(spare, lacking[spare.labels], seed)
    validation = parts.validation
    if taken_back and not (validation := splits.apart_from(validation, taken_back, parts.groups)):
        raise UsageError(f"`imbalance={ratio:g}` leaves no image to validate on. Raise it.")
    test = (taken_back and splits.apart_from(parts.test, taken_back, parts.groups)) or parts.test
    copies = np.append(parts.copies, parts.test.digests[~np.isin(parts.test.rows, test.rows)])
    return parts._replace(train=kept + taken_back, validation=validation, test=test, copies=copies)


def is_skewed(counts: np.ndarray) -> bool:
    return bool(counts.max() > _SKEWED * counts.min())


def default_balance(counts: np.ndarray, for_skewed: str) -> str:
    if not is_skewed(counts):
        return "none"
    log.info(
        f"The largest class has {counts.max():,} training images and the smallest "
        f"{counts.min():,}, so rare classes are favoured (`balance={for_skewed}`). "
        "`balance=none` turns that off."
    )
    return for_skewed


def report_unvalidated(parts: Splits, class_names: Sequence[str]) -> None:
    missing = np.setdiff1d(np.arange(len(class_names)), parts.validation.labels)
    if len(missing):
        outcome = "have no say in choosing the model" if parts.test else "are not scored"
        names = names_text([class_names[label] for label in missing])
        log.info(
            f"With no image to spare for validation, these classes are trained on, but "
            f"{outcome}: {names}"
        )
