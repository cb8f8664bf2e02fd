"""Writes a `Predictor` in each format, and runs the file in that format's own runtime."""

import contextlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.serving.metadata import EXPORTED
from tf_ssl.version import VERSION

Runner = Callable[[np.ndarray], np.ndarray]  # from pixels at the model's size, or from waveforms


def saved_model(model: Any, path: Path, _: None) -> Runner:
    runner = model.write_saved_model(path)
    (path / "assets.extra").mkdir(exist_ok=True)
    (path / "assets.extra" / EXPORTED).write_text(_about(model))
    return runner


def litert(model: Any, path: Path, calibration: np.ndarray | None) -> Runner:
    """With `calibration` images, weights and activations are int8; input and output stay float."""
    from ai_edge_litert.interpreter import Interpreter
    from tensorflow.lite.python.convert_phase import ConverterError

    with storage.scratch(path.parent) as folder, contextlib.redirect_stdout(io.StringIO()):
        archive = keras.export.ExportArchive()
        archive.track(model.network)
        archive.add_endpoint("serving_default", *_function(model))
        archive.write_out(str(folder), verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
        if calibration is not None:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: (
                [np.array([x], np.float32)] for x in calibration
            )
        try:
            path.write_bytes(_with_marks_last(converter.convert()))
        except ConverterError as error:
            raise _cannot_express("LiteRT", re.findall(r"'tf\.(\w+)' op", str(error))) from error
    # LiteRT's own convention for labels and other files: a zip archive after the model.
    with zipfile.ZipFile(path, "a") as extras:
        extras.writestr(EXPORTED, _about(model))
    runner = Interpreter(str(path)).get_signature_runner()
    return lambda x: runner(**_feed(model, x))[model.main_output]


def _with_marks_last(content: bytes) -> bytearray:
    """The converter shuffles the outputs, and programs often take the first for the answer."""
    from ai_edge_litert import schema_py_generated as schema

    graph = schema.Model.GetRootAs(edited := bytearray(content)).Subgraphs(0)
    outputs = graph.OutputsAsNumpy()  # a view of those bytes
    outputs[:] = sorted(outputs, key=lambda i: graph.Tensors(i).Type() == schema.TensorType.BOOL)
    return edited


def onnx(model: Any, path: Path, _: None) -> Runner:
    import onnxruntime
    import tf2onnx
    from onnx import defs
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
    from tf2onnx.handler import tf_op

    tf_op("Erfc")(_Erfc)
    function, signature = _function(model)
    # Batched first, since tf2onnx would make a captured constant into a second input.
    frozen = convert_variables_to_constants_v2(function.get_concrete_function(*signature))
    outputs = dict(zip((each.name for each in frozen.outputs), _outputs(model), strict=True))
    names = {frozen.inputs[0].name: model.signature.name} | outputs
    graph, _ = tf2onnx.convert.from_graph_def(
        frozen.graph.as_graph_def(),
        input_names=[frozen.inputs[0].name],
        output_names=list(outputs),
        tensors_to_rename=names,
        opset=17,
    )
    if unknown := [node.op_type for node in graph.graph.node if not defs.has(node.op_type)]:
        raise _cannot_express("ONNX", unknown)
    graph.metadata_props.add(key=EXPORTED, value=_about(model))
    path.write_bytes(graph.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: session.run([model.main_output], _feed(model, x))[0]


WRITERS: dict[str, Callable[..., Runner]] = {
    "saved_model": saved_model,
    "litert": litert,
    "onnx": onnx,
}


class _Erfc:
    """Teaches tf2onnx `erfc(x) = 1 - erf(x)`, on which TensorFlow's GELU rests."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        one = graph.make_const(f"{node.name}_one", np.ones((), np.float32))
        erf = graph.make_node("Erf", node.input[:1])
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _cannot_express(format: str, operations: Iterable[str]) -> UsageError:
    names = ", ".join(sorted(set(operations))) or "one of its layers"
    return UsageError(
        f"{format} has no form for what this encoder computes: {names}. Export it with "
        "`format=saved_model`."
    )


def _about(model: Any) -> str:
    return json.dumps({"tf_ssl": VERSION, **model.about()}, indent=2)


def _feed(model: Any, inputs: np.ndarray) -> dict[str, np.ndarray]:
    return {model.signature.name: inputs.astype(np.float32)}


def _outputs(model: Any) -> list[str]:
    """In alphabetical order, which is that of a traced function's outputs."""
    return [model.main_output, *["unfamiliar"] * bool(model.metadata)]


def _function(model: Any) -> tuple[Any, list[tf.TensorSpec]]:
    names, signature = _outputs(model), [model.signature]

    def serve(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        return {k: v for k, v in model.serve(pixels).items() if k in names}

    return tf.function(serve, input_signature=signature, autograph=False), signature
