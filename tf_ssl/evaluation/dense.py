"""The metrics of dense tasks. Each adds up images, and divides once at the end."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tf_ssl.data.annotations.objects import CROWD, DIFFICULT, PLAIN

Answer = Mapping[str, np.ndarray]  # a model's, for one image
SURE = 0.5  # the score from which a box is shown, and counts in an image's own score


class Metric(Protocol):
    def add(self, truth: np.ndarray, answer: Answer) -> float:
        """Returns a score of this image alone, from 0 to 1."""

    def scores(self) -> dict[str, float]:
        """The first is the headline."""

    def by_class(self) -> list[float | None]: ...


class Overlap:
    """mIoU: the mean of `TP / (TP + FP + FN)` over the classes that are true or predicted."""

    def __init__(self, mask_values: Sequence[int], **_: Any) -> None:
        self._values = mask_values
        self.confusions = np.zeros((len(mask_values),) * 2, np.int64)

    def add(self, truth: np.ndarray, answer: Answer) -> float:
        guesses, truth = (
            np.searchsorted(self._values, answer["mask"][truth >= 0]),
            truth[truth >= 0],
        )
        pairs = np.bincount(len(self._values) * truth + guesses, minlength=self.confusions.size)
        self.confusions += pairs.reshape(self.confusions.shape)
        return float(np.nanmean(_ious(pairs.reshape(self.confusions.shape))))

    def scores(self) -> dict[str, float]:
        accuracy = self.confusions.trace() / self.confusions.sum()
        return {"miou": float(np.nanmean(_ious(self.confusions))), "pixels": float(accuracy)}

    def by_class(self) -> list[float | None]:
        return [None if np.isnan(each) else each for each in _ious(self.confusions).tolist()]


class DepthErrors:
    """Over valid pixels: the shares within a factor of 1.25, 1.25^2 and 1.25^3; rel; and rms."""

    def __init__(self, **_: Any) -> None:
        self._sums, self._count = np.zeros(5), 0

    def add(self, truth: np.ndarray, answer: Answer) -> float:
        guess, truth = answer["depth"][truth > 0].astype(float), truth[truth > 0].astype(float)
        guess = np.where(np.isfinite(guess), guess, 1e-6)
        factor, error = np.maximum(guess / truth, truth / guess), np.abs(guess - truth)
        within = [factor < 1.25**n for n in (1, 2, 3)]
        self._sums += [each.sum() for each in (*within, error / truth, error**2)]
        self._count += len(truth)
        return float(within[0].mean())

    def scores(self) -> dict[str, float]:
        d1, d2, d3, rel, square = (self._sums / self._count).tolist()
        return {"delta1": d1, "delta2": d2, "delta3": d3, "rel": rel, "rms": square**0.5}

    def by_class(self) -> list[float | None]:
        return []


class AveragePrecision:
    """AP50, and the mean over IoUs from 0.5 to 0.95, as pycocotools scores them."""

    def __init__(self, class_names: Sequence[str], most_boxes: int) -> None:
        self._classes, self._most_boxes, self._images = len(class_names), most_boxes, 0
        self._truths, self._found = list[dict[str, Any]](), list[dict[str, Any]]()
        self._precisions: np.ndarray | None = None

    def add(self, truth: np.ndarray, answer: Answer) -> float:
        """Returns the share of true and sure boxes that have a partner of the other kind."""
        self._images += 1
        count = int(answer["count"])
        found = np.column_stack([answer[name][:count] for name in ("boxes", "classes", "scores")])
        for row in truth.tolist():
            # A box whose area is out of range is ignored, which is what "difficult" asks for.
            marks = {"iscrowd": int(row[5] == CROWD), "area": -1 if row[5] == DIFFICULT else 1}
            self._truths.append(self._entry(row, len(self._truths)) | marks)
        for row in found.tolist():
            self._found.append(self._entry(row, len(self._found)) | {"score": row[5], "area": 1})

        plain, sure = truth[truth[:, 5] == PLAIN], found[found[:, 5] >= SURE]
        if not (len(plain) and len(sure)):
            return float(len(plain) == len(sure))
        ious = coco_mask.iou(_xywh(sure), _xywh(plain), [0] * len(plain))
        pairs = (ious >= 0.5) & (sure[:, 4:5] == plain[:, 4])
        return float((pairs.any(0).sum() + pairs.any(1).sum()) / sum(pairs.shape))

    def scores(self) -> dict[str, float]:
        precisions = self._by_iou_and_class()
        scored = precisions[:, precisions[0] >= 0] if (precisions >= 0).any() else np.zeros((1, 1))
        return {"ap50": float(scored[0].mean()), "map": float(scored.mean())}

    def by_class(self) -> list[float | None]:
        return [each if each >= 0 else None for each in self._by_iou_and_class()[0].tolist()]

    def _entry(self, row: list[float], place: int) -> dict[str, Any]:
        box = _xywh(np.array([row]))[0].tolist()
        return {"id": place + 1, "image_id": self._images, "category_id": int(row[4]), "bbox": box}

    def _by_iou_and_class(self) -> np.ndarray:
        """Returns [10, classes], with -1 for a class that has no true box."""

        def indexed(annotations: list[dict[str, Any]]) -> COCO:
            coco = COCO()
            coco.dataset = {
                "images": [{"id": i + 1} for i in range(self._images)],
                "categories": [{"id": i} for i in range(self._classes)],
                "annotations": annotations,
            }
            coco.createIndex()
            return coco

        if self._precisions is None:
            with contextlib.redirect_stdout(io.StringIO()):
                scorer = COCOeval(indexed(self._truths), indexed(self._found), "bbox")
                scorer.params.areaRng, scorer.params.maxDets = [[0, 2]], [self._most_boxes]
                scorer.evaluate()
                scorer.accumulate()
            self._precisions = scorer.eval["precision"][..., 0, 0].mean(axis=1)
        return self._precisions


METRICS: dict[str, Any] = {
    "segmentation": Overlap,
    "detection": AveragePrecision,
    "depth": DepthErrors,
}


def _ious(confusions: np.ndarray) -> np.ndarray:
    """A class that is neither true nor predicted has NaN."""
    unions = confusions.sum(0) + confusions.sum(1) - confusions.diagonal()
    return confusions.diagonal() / np.where(unions, unions, np.nan)


def _xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:4] - boxes[:, :2]]).astype(float)
