"""What few-shot training and its evaluation share: choosing images for episodes."""

from collections.abc import Collection, Sequence

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, names_text
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.sampling import Episode, can_be_spared

_STRAY_COPIES, _STRAY_SHARE = 9, 0.1  # CIFAR-100 has some images under two classes


def usable_in_episodes(
    images: Dataset,
    class_names: Sequence[str],
    episode: Episode,
    kind: str,
    ignored: Collection[str] = (),
) -> Dataset:
    """Leaves out repeated images, and the classes that are too small, which it names."""
    present = set(images.store.split.class_names).difference(ignored)
    images = images.labeled()
    images = images[np.sort(np.unique(images.digests, return_index=True)[1])]
    counts = np.bincount(images.labels, minlength=len(class_names))
    sizes = {
        name: count for name, count in zip(class_names, counts, strict=True) if name in present
    }
    if small := [name for name, count in sizes.items() if count <= episode.shots]:
        log.info(
            f"Left out of the {kind} episodes, with under {episode.shots + 1} usable images: "
            f"{names_text(small)}"
        )
    if short := [k for k, count in sizes.items() if 0 < count - episode.shots < episode.queries]:
        log.info(f"Too small for {episode.queries} queries, so some repeat: {names_text(short)}")
    if (left := len(sizes) - len(small)) < episode.ways:
        raise UsageError(
            f"The {kind} episodes need {episode.ways} classes with at least {episode.shots + 1} "
            f"images, and there are {left}. Lower `ways` or `shots`."
        )
    return images[counts[images.labels] > episode.shots]


def trained_classes(labels: np.ndarray, is_trained_on: np.ndarray) -> np.ndarray:
    """Returns those that an encoder learned, by more than a few misfiled copies."""
    counts, sizes = np.bincount(labels, is_trained_on), np.bincount(labels)
    return np.flatnonzero(counts > np.minimum(_STRAY_COPIES, _STRAY_SHARE * sizes))


def report_groups(images: Dataset, groups: Groups, class_names: Sequence[str], shots: int) -> None:
    if (numbers := groups_of(images, groups)) is None:
        return
    by_class = {class_names[i]: numbers[images.labels == i] for i in np.unique(images.labels)}
    mixed = [name for name, own in by_class.items() if not can_be_spared(own, shots).any()]
    if groups.is_guess and len(mixed) < len(by_class):
        log.info("Scored queries come from other subfolders than their examples (`group_by`).")
    if mixed and (len(set(numbers)) > len(by_class) or not groups.is_guess):
        log.warning(
            f"With no group to spare beside {shots} examples, these classes are scored within "
            f"their groups, which flatters them: {names_text(mixed)}"
        )


def groups_of(images: Dataset, groups: Groups) -> np.ndarray | None:
    """Numbers the groups; an image that has none is its own."""
    numbers = groups.with_singles(images)
    return None if (numbers < 0).all() else numbers
