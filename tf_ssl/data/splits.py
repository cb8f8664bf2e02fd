"""Decides which images are trained on and which are held out."""

from typing import NamedTuple

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.data import leaks
from tf_ssl.data.dataset import NO_LABEL, Dataset
from tf_ssl.data.groups import ALONE, Groups
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.sampling import rank_in_class
from tf_ssl.data.sources import Decoded

SHARE_OF_FEW_LABELS = 0.3  # that is held out when it must both choose and score
_MOST_HELD_OUT = 5000


class Splits(NamedTuple):
    """The images of a run or an evaluation. Every score takes its images from here."""

    train: Dataset
    validation: Dataset  # labelled; may be empty
    test: Dataset  # likewise
    copies: np.ndarray  # the digests of copies of training images, left out of the two
    related: int  # to training images by their group, and left out too
    only_copies: bool  # are there for the final score
    groups: Groups  # none, if a guess at them came to nothing
    notes: list[str]  # to tell the user

    def record(self, images: Dataset) -> TrainedOn:
        """Returns what is kept with a model that has learned the labels of `images`."""
        return TrainedOn.of(images, self.groups, self.copies)

    def describe_scored(self, count: int) -> str:
        """Names `count` images of the final score: test if there are any, else validation."""
        kind = "copies of training" if self.only_copies else "test" if self.test else "held-out"
        return f"{count:,} {kind} images"


def partition(
    data: Decoded,
    share: float,
    seed: int,
    groups: Groups,
    *,
    needs_validation: bool = False,
    before: TrainedOn = leaks.NOTHING,
    fixed: np.ndarray | bool = False,
) -> Splits:
    """Returns the source's own splits; if those leave nothing to score on, holds out `share`.

    Nothing is scored that leaks from the training images, or from those that the encoder was
    trained on `before`. The training images that `fixed` marks are not held out.
    """
    train, notes = data.splits["train"], list[str]()
    held = {name: data.splits.get(name, train[:0]).labeled() for name in ("val", "test")}
    trained_groups = groups.present(train if any(held.values()) else train[:0])
    if any(groups.are_generic(groups.present(each), trained_groups) for each in held.values()):
        groups = Groups("none")
        notes.append("Every split has the same subfolders, so they are not taken for groups.")
    related, copied = 0, train.digests[:0]
    for name, images in held.items():
        held[name] = _unrelated(images, leaks.related(images, groups, train, before=before), name)
        related += len(images) - len(held[name])
    if not held["val"] and (needs_validation or not held["test"]):
        is_fixed = np.isin(train.digests, before.digests) | fixed
        is_fixed |= leaks.related(train, groups, before=before)
        train, held["val"], said = _hold_out_groups(train, share, seed, groups, is_fixed)
        notes += said
        if groups.is_guess and not said and not held["test"]:
            groups = Groups("none")

    only_copies = False
    for name, images in held.items():
        is_copy = leaks.find(images, Groups("none"), train, before=before).any
        only_copies = bool(is_copy.all()) if images else only_copies
        if not is_copy.all():  # otherwise they stay, and the caller refuses them
            held[name], copied = images[~is_copy], np.append(copied, images.digests[is_copy])
    validation = apart_from(held["val"], held["test"], groups) or held["val"]
    return Splits(train, validation, held["test"], copied, related, only_copies, groups, notes)


def apart_from(images: Dataset, others: Dataset, groups: Groups) -> Dataset:
    """Leaves out the images of which `others` has a copy, or a member of the same group."""
    return images[~leaks.find(images, groups, others).any]


def _unrelated(images: Dataset, is_related: np.ndarray, split: str) -> Dataset:
    if images and is_related.all():
        raise UsageError(
            f"Every image in {split}/ has the group of a training image, as when a patient is on "
            "both sides. Move whole groups there; or if they are no groups, give `group_by=none`."
        )
    return images[~is_related]


def hold_out(
    images: Dataset,
    share: float,
    seed: int,
    group_of: np.ndarray | None = None,
    is_fixed: np.ndarray | bool = False,
) -> tuple[Dataset, Dataset]:
    """Splits off about `share` of each class: at least one image or group, and never all.

    Images that `is_fixed` marks stay, with their groups.
    """
    labeled = images.labels != NO_LABEL
    share = min(share, _MOST_HELD_OUT / max(labeled.sum(), 1))
    counts = np.bincount(images.strata[labeled], minlength=1)
    quota = np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)
    rng = np.random.default_rng(seed)
    if group_of is None:
        free = np.where(is_fixed, NO_LABEL, images.strata)
        held = (free != NO_LABEL) & (rank_in_class(free, rng) < quota[free])
    else:
        is_fixed = is_fixed | np.isin(group_of, group_of[is_fixed & (group_of != ALONE)])
        free = np.where(is_fixed, NO_LABEL, images.strata)
        held = _whole_groups(free, group_of, counts, quota, rng)
    return images[~held], images[held].labeled()


def per_class(images: Dataset, count: int | np.ndarray, seed: int) -> Dataset:
    """Returns `count` images of each class; at one seed, a smaller set lies within a larger."""
    return images[rank_in_class(images.strata, np.random.default_rng([seed, 1])) < count]


def _hold_out_groups(
    images: Dataset, share: float, seed: int, groups: Groups, is_fixed: np.ndarray
) -> tuple[Dataset, Dataset, list[str]]:
    """Holds out whole groups. Subfolders that are too few for that are taken for no groups."""
    plain = hold_out(images, share, seed, is_fixed=is_fixed)
    group_of = groups.of(images) if plain[1] else np.array([ALONE])
    if (group_of == ALONE).all():
        if plain[1] and groups.is_by_folder:
            raise UsageError("`group_by=folder` needs subfolders inside the class folders.")
        return *plain, []
    train, held = hold_out(images, share, seed, group_of, is_fixed)
    unscored = len(np.setdiff1d(plain[1].labels, held.labels))
    if not groups.is_guess:
        if not held:
            raise UsageError("`group_by` leaves each class one group, so none can be held out.")
        return train, held, [f"{unscored:,} classes have one group, and no score."] * bool(unscored)
    if 2 * unscored > len(np.unique(plain[1].labels)):
        return *plain, []
    note = "Subfolders of the classes are held out whole; `group_by=none` turns that off."
    return train, held, [note, *[f"{unscored:,} classes have one, and no score."] * bool(unscored)]


def _whole_groups(
    labels: np.ndarray,
    group_of: np.ndarray,
    counts: np.ndarray,
    quota: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Takes, in random order, the groups that bring the classes closer to their quota."""
    singles = group_of.max() + 1 + np.arange(len(labels))
    group_of = np.unique(np.where(group_of == ALONE, singles, group_of), return_inverse=True)[1]
    members = np.argsort(group_of, kind="stable")
    bounds = np.concatenate([[0], np.bincount(group_of).cumsum()])
    taken, held = np.zeros(len(bounds) - 1, bool), np.zeros_like(counts)

    def take(group: int, only_if_closer: bool) -> None:
        own = labels[members[bounds[group] : bounds[group + 1]]]
        classes, added = np.unique(own[own != NO_LABEL], return_counts=True)
        before, wanted = held[classes], quota[classes]
        is_closer = np.abs(before + added - wanted).sum() < np.abs(before - wanted).sum()
        helps = is_closer if only_if_closer else (before == 0).any()
        if helps and (before + added < counts[classes]).all():
            taken[group], held[classes] = True, before + added

    for group in rng.permutation(len(taken)):
        if (held >= quota).all():
            break
        take(group, only_if_closer=True)
    # A class whose groups are all too large for its quota gives up its smallest.
    lacking = np.unique(group_of[(labels != NO_LABEL) & (held[labels] == 0)])
    for group in lacking[np.argsort(np.diff(bounds)[lacking], kind="stable")]:
        take(group, only_if_closer=False)
    return taken[group_of]
