"""What can be known of TensorFlow's GPU path without a GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import pixels
from tensorflow.python.framework import kernels

import tf_ssl
from tf_ssl.networks.precision import computing_in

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
        model, optimizer = tf_ssl.SLA(encoder, 3, augment=augment, cutmix=0.5), tf_ssl.SGD(0.1)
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
