"""A run that learns from labels, and is judged by its accuracy."""

from typing import Any

import numpy as np

from tf_ssl.augment import transform_sets, transforms
from tf_ssl.data import splits
from tf_ssl.data.groups import Groups
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.sources import Decoded
from tf_ssl.errors import UsageError
from tf_ssl.methods.balance import Balance
from tf_ssl.runs import assembly, defaults, skew, starts
from tf_ssl.runs.classifier_judge import ClassifierJudge
from tf_ssl.runs.defaults import Values
from tf_ssl.runs.messages import say
from tf_ssl.runs.taught import taught_to

_HELD_OUT = 0.1
_FOR_SKEWED = "drw"  # see docs/results.md


class Classification:
    """A `Job`."""

    def __init__(self, data: Decoded, values: Values) -> None:
        if not data.class_names:
            raise UsageError(
                f"--method={values['method']} needs labels, and {data.name} has one class or none. "
                "Put the images of each class in a subfolder, or learn without labels with "
                "--method=byol."
            )
        if data.is_multi_label:
            raise UsageError(
                f"--method={values['method']} takes one label an image, and {data.name} has "
                "several. Train with --method=byol, then fit a classifier with tf_ssl.evaluate."
            )
        seed, share = values["split_seed"], values.get("held_out", _HELD_OUT)
        groups = Groups(values["group_by"], data.class_names)
        taught = taught_to(values["encoder"])
        parts = splits.partition(data, share, seed, groups, needs_validation=True, taught=taught)
        if not parts.validation:
            raise UsageError(
                f"Every class in {data.name} has one image, or only ones that --encoder was "
                "trained on, so none can be held out for validation. Add images, or a val/ folder."
            )
        if unlabeled := len(parts.train) - len(parts.train.labeled()):
            say(f"Not used, being in no class subfolder: {unlabeled:,} images")
        parts = parts._replace(train=parts.train.labeled())
        if limit := values["per_class"]:
            parts = parts._replace(train=splits.per_class(parts.train, limit, seed))
            if short := int(np.sum(np.bincount(parts.train.labels) < limit)):
                say(f"{short:,} classes have fewer than {limit:,} images left to train on.")
        if ratio := values["imbalance"]:
            # Held-out images that give the final score must all stay.
            pool = data.splits["train"].labeled() if parts.test and not limit else parts.train
            parts = skew.long_tailed(parts, pool, data.class_names, ratio, seed)
        skew.report_unvalidated(parts, data.class_names)
        self.train = parts.train
        self._counts = np.bincount(self.train.labels, minlength=len(data.class_names))

        self.parts, self.class_names = parts, data.class_names
        self.scored = parts.test or parts.validation
        self.scored_on = parts.describe_scored(len(self.scored))
        self.settled: dict[str, Any] = {"held_out": share}
        self.settled["balance"] = values.get("balance") or skew.default_balance(
            self._counts, _FOR_SKEWED
        )
        if "transforms" in values:
            self.settled["transforms"] = distinct_transforms(self.train, values)

    def defaults(self, values: Values, on_gpu: bool, is_trained: bool) -> dict[str, Any]:
        return defaults.classification(values, is_trained)

    def model(self, values: Values) -> Any:
        kind, names = values["balance"], self.class_names
        # For drw, the step is set once the run's length is known.
        balance = Balance(self._counts.tolist(), "ldam" in kind, 0 if kind == "weights" else None)
        return assembly.method(
            values,
            starts.encoder(values, any_size=False),
            num_classes=len(names),
            class_names=names,
            balance=None if kind == "none" else balance,
        )

    def judge(self, model: Any, values: Values) -> ClassifierJudge:
        return ClassifierJudge(model, self.train, self.parts, assembly.augment(values), values)


def distinct_transforms(images: ImageSet, values: Values) -> str:
    """Drops the transforms that repeat others on this data."""
    members = transform_sets.members(name := values["transforms"])
    if values["turn"] and any(transform_sets.parse(each).quarter_turns for each in members):
        raise UsageError("--turn would hide the rotations of --transforms. Leave it out.")
    sample = images.sample(max(2**20 // images.store.side**2, 16), seed=0).centres()
    repeats = [members[j] for j in transforms.repeats(members, sample)]
    if not repeats:
        return name
    kept = [member for member in members if member not in repeats]
    outcome = (
        f"Training with {','.join(kept)}."
        if len(kept) > 1
        else "What is left is ordinary training; try --transforms=rotation."
    )
    say(
        f"These images cannot tell {','.join(repeats)} from other transforms, as happens with "
        f"colour orders on gray images. {outcome}"
    )
    return ",".join(kept)
