import numpy as np
import pytest
from sklearn import metrics

from tf_ssl.data.annotations.objects import CROWD, DIFFICULT, PLAIN
from tf_ssl.evaluation import dense


def test_miou_is_that_of_scikit_learn_over_all_pixels_together():
    rng, values = np.random.default_rng(0), np.array([0, 3, 7, 9])
    truths = [rng.integers(-1, 3, shape) for shape in ((5, 9), (20, 30))]
    guesses = [np.where(rng.random(t.shape) < 0.6, t % 3, 1) for t in truths]
    metric = dense.Overlap(values)
    for truth, guess in zip(truths, guesses, strict=True):
        metric.add(truth, {"mask": values[guess]})
    truth, guess = (np.concatenate([*map(np.ravel, each)]) for each in (truths, guesses))
    pair = truth[truth >= 0], guess[truth >= 0]
    expected = metrics.jaccard_score(*pair, average="macro"), metrics.accuracy_score(*pair)
    assert tuple(metric.scores().values()) == pytest.approx(expected)
    assert metric.by_class()[3] is None


def test_an_image_with_a_small_object_that_is_missed_scores_low():
    truth = np.pad([[1]], 20)
    assert dense.Overlap([0, 1]).add(truth, {"mask": 0 * truth}) < 0.5


def test_depth_errors_are_those_of_scikit_learn_over_valid_pixels():
    rng, metric, pairs = np.random.default_rng(0), dense.DepthErrors(), []
    for shape in ((5, 9), (20, 30)):
        truth, guess = rng.uniform(1, 4, (2, *shape))
        truth[rng.random(shape) < 0.3] = 0
        metric.add(truth, {"depth": guess})
        pairs += [pair for pair in zip(truth.flat, guess.flat, strict=True) if pair[0]]
    truth, guess = np.transpose(pairs)
    expected = {
        f"delta{n}": np.mean(abs(np.log(guess / truth)) < n * np.log(1.25)) for n in (1, 2, 3)
    }
    expected["rel"] = metrics.mean_absolute_percentage_error(truth, guess)
    expected["rms"] = metrics.root_mean_squared_error(truth, guess)
    assert metric.scores() == pytest.approx(expected)


def iou(a, b):
    both = np.prod(np.clip(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0, None))
    return both / (np.prod(a[2:4] - a[:2]) + np.prod(b[2:4] - b[:2]) - both)


def average_precision(truths, founds, label, threshold):
    """Matches by falling score, each true box once, a difficult one last; 101 points of recall."""
    outcomes = []
    for truth, found in zip(truths, founds, strict=True):
        free = [row for row in truth if row[4] == label]
        for box in sorted(found[found[:, 4] == label], key=lambda row: -row[5]):
            near = [
                (t[5] == PLAIN, iou(box, t), i)
                for i, t in enumerate(free)
                if iou(box, t) >= threshold
            ]
            if not near or free.pop(max(near)[2])[5] == PLAIN:
                outcomes.append((-box[5], bool(near)))
    hits = np.cumsum([hit for _, hit in sorted(outcomes)])
    recall = hits / sum(((t[:, 4] == label) & (t[:, 5] == PLAIN)).sum() for t in truths)
    precision = hits / np.arange(1, len(hits) + 1)
    return np.mean([precision[recall >= r].max(initial=0) for r in np.linspace(0, 1, 101)])


def answer(found):
    return {
        "boxes": found[:, :4],
        "classes": found[:, 4],
        "scores": found[:, 5],
        "count": len(found),
    }


def test_ap_agrees_with_a_plain_implementation():
    rng, metric, truths, founds = (
        np.random.default_rng(0),
        dense.AveragePrecision("abc", 100),
        [],
        [],
    )
    for count in (0, 3, 8, 12, 20):
        corners, kinds = rng.uniform(0, 100, (count, 2)), DIFFICULT * (rng.random(count) < 0.2)
        sizes, labels = rng.uniform(20, 40, (count, 2)), rng.integers(0, 2, count)
        truths.append(truth := np.column_stack([corners, corners + sizes, labels, kinds]))
        found = np.vstack([truth, truth[::2], [5, 5, 30, 30, 1, 0]])
        found[:, :4] += rng.uniform(-5, 5, (len(found), 4))
        found[:, 5] = rng.random(len(found))
        founds.append(found)
        metric.add(truth, answer(found))
    table = np.array(
        [
            [average_precision(truths, founds, c, t) for c in (0, 1)]
            for t in np.linspace(0.5, 0.95, 10)
        ]
    )
    assert metric.scores() == pytest.approx({"ap50": table[0].mean(), "map": table.mean()})
    assert metric.by_class() == pytest.approx([*table[0], None])
    assert 0.1 < table.mean() < 0.6


def test_boxes_in_a_crowd_are_no_mistakes_and_finding_nothing_scores_0():
    truth = np.array([[0, 0, 10, 10, 0, PLAIN], [20, 0, 90, 90, 0, CROWD]], float)
    found = np.array([[30, 0, 40, 9, 0, 0.9], [50, 0, 60, 9, 0, 0.8], [0, 0, 10, 10, 0, 0.7]])
    for boxes, expected in ((found, 1), (found[:0], 0)):
        metric = dense.AveragePrecision("a", 100)
        metric.add(truth, answer(boxes))
        assert metric.scores()["ap50"] == pytest.approx(expected)
