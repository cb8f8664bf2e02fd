import numpy as np
import pytest
from helpers import pixels, tiny_encoder
from keras import ops

import tf_ssl
from tf_ssl.losses import unit
from tf_ssl.methods.simclr import nt_xent


def by_the_paper(first, second, temperature):
    rows = np.concatenate([first, second]).astype(np.float64)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    similarities, count = rows @ rows.T / temperature, len(rows)
    losses = [
        np.log(np.exp(np.delete(similarities[i], i)).sum())
        - similarities[i, (i + count // 2) % count]
        for i in range(count)
    ]
    return np.reshape(losses, (2, -1)).mean(axis=0)


def test_the_test_vector():
    both = unit(np.float32([[[1, 0], [3, 4]], [[0, 2], [-1, 1]]]))
    assert np.mean(nt_xent(both, both, ops.arange(2), 0.5)) == pytest.approx(0.649522, abs=1e-5)


def test_a_replica_scores_its_own_rows_against_everyone():
    vectors = np.random.default_rng(0).normal(size=(6, 2, 4))
    ours = nt_xent(unit(vectors[3:]), unit(vectors), ops.arange(3, 6), 0.1)
    np.testing.assert_allclose(ours, by_the_paper(vectors[:, 0], vectors[:, 1], 0.1)[3:], atol=1e-4)


def test_the_objective_takes_both_views_in_one_pass():
    model = tf_ssl.SimCLR(tiny_encoder(), projection_size=4, temperature=0.3)
    first, second = np.float32(pixels(5)), np.float32(pixels(5, seed=1)) / 2
    features = model.encoder(np.concatenate([first, second]), training=True)
    expected = by_the_paper(*np.split(model.projector(features, training=True).numpy(), 2), 0.3)
    np.testing.assert_allclose(model.objective(first, second), expected, atol=1e-4)
