"""What can be known of TensorFlow's GPU path without a GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import pixels
from tensorflow.python.framework import kernels

import tf_ssl
from tf_ssl.networks.precision import computing_in
from tf_ssl.tasks import steps
from tf_ssl.training import replicas

# Graph plumbing, which the runtime resolves and no kernel runs.
PLUMBING = {"Placeholder", "NoOp", "If", "StatelessIf", "While", "StatelessWhile"}


def compiled(method, precision):
    encoder = tf_ssl.resnet("resnet8", 8)
    if method == "byol":
        views = tf_ssl.view_pair(8, blur=0.5, turn=0.5)
        model, optimizer = tf_ssl.BYOL(encoder, views, hidden_size=8), tf_ssl.LARS(0.1)
    elif method == "simclr":
        model, optimizer = tf_ssl.SimCLR(encoder), keras.optimizers.AdamW()
    else:
        augment = tf_ssl.Augment(8, padding=1, cutout=2, autoaugment=True)
        model, optimizer = tf_ssl.SLA(encoder, 3, augment=augment, cutmix=0.5), tf_ssl.Muon(0.1)
    if precision == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    model.compile(optimizer)
    model.build_optimizer()
    return model


def runs_on_a_gpu(node):
    def allows(constraint):
        value = node.attr[constraint.name]
        return {*value.list.type, value.type} - {0} <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")
@pytest.mark.parametrize(
    ("method", "precision", "replicas"),
    [
        ("byol", "mixed_bfloat16", 2),
        ("byol", "mixed_float16", 1),
        ("simclr", "mixed_float16", 2),
        ("sla", "mixed_bfloat16", 2),
    ],
)
def test_every_operation_of_a_step_has_a_gpu_kernel(method, precision, replicas, two_replicas):
    strategy = two_replicas if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        model = compiled(method, precision)
    batch = (tf.constant(pixels(4)), tf.constant([0, 1, 2, 0]))[: 1 + bool(model.label_count)]
    with computing_in(precision, model):
        step = tf.function(lambda data: strategy.run(model.train_step, (data,)), autograph=False)
        graph = step.get_concrete_function(batch).graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    assert len(nodes) > 1000
    on_the_host = {
        (node.op, tf.as_dtype(node.attr["T"].type or 1).name)
        for node in nodes
        if node.op not in PLUMBING and not runs_on_a_gpu(node)
    }
    assert not on_the_host


@pytest.mark.parametrize(
    ("method", "precision"), [("byol", "mixed_float16"), ("sla", "mixed_bfloat16")]
)
def test_a_step_in_mixed_precision_compiles_with_xla(method, precision):
    model = compiled(method, precision)
    model.jit_compile = True
    with computing_in(precision, model):
        loss = model.fit(pixels(8), np.arange(8) % 3, batch_size=4, verbose=0).history["loss"]
    assert model.jit_compile
    assert 0 < np.float32(loss)[0] < 20


def test_draws_are_the_same_with_xla_and_without():
    compiled = tf.function(lambda step: replicas.shared_draws(99, (5, step)), jit_compile=True)
    for step in map(tf.constant, (-8, 0, 12345)):
        expected = tf.random.stateless_uniform([99], [5, step])  # which stored runs were drawn by
        np.testing.assert_array_equal(replicas.shared_draws(99, (5, step)), expected)
        np.testing.assert_array_equal(compiled(step), expected)


@pytest.mark.parametrize("words", ["OOM when allocating tensor", "Out of memory while trying"])
def test_running_out_of_memory_gets_advice_in_the_words_of_either_runtime(words, tmp_path):
    with pytest.raises(tf_ssl.UsageError, match="does not fit"):  # noqa: SIM117
        with steps.failures_explained(tmp_path, None, ""):
            raise tf.errors.ResourceExhaustedError(None, None, words)


def test_determinism_is_asked_for_unless_xla_would_refuse_it():
    model = compiled("byol", "float32")
    assert steps.can_repeat_exactly(model)
    model.jit_compile = True
    assert not steps.can_repeat_exactly(model)


def test_accumulated_gradients_are_reduced_in_the_update_alone(two_replicas, monkeypatch):
    def counted(*arguments, **options):
        graphs.append(tf.compat.v1.get_default_graph().name)
        return reduce(*arguments, **options)

    graphs, reduce = [], two_replicas.extended._batch_reduce_to
    monkeypatch.setattr(two_replicas.extended, "_batch_reduce_to", counted)
    with two_replicas.scope():
        weights = [keras.Variable(np.ones(3, np.float32)) for _ in range(5)]
        (optimizer := tf_ssl.Accumulate(tf_ssl.SGD(1.0), 2)).build(weights)
    step = tf.function(lambda: two_replicas.run(lambda: optimizer.apply([tf.ones(3)] * 5, weights)))
    step(), step()
    assert weights[0].numpy()[0] == -1
    assert len(graphs) == 1
    assert "cond" in graphs[0]
