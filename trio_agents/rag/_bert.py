"""Writes a BERT checkpoint as an ONNX graph, for models that are published with no export."""

from pathlib import Path
from typing import Any

from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.extras import needs_extra

with needs_extra("rag"):
    import numpy as np
    from numpy.typing import NDArray
    from onnx import TensorProto, helper
    from safetensors.numpy import load_file

Weights = dict[str, NDArray[np.float32]]

_FUSED = "com.microsoft"  # ONNX Runtime's own operators.


class _Graph:
    def __init__(self, checkpoint: Path, epsilon: float) -> None:
        self.stored = {k.removeprefix("bert."): v for k, v in load_file(checkpoint).items()}
        self.nodes: list[Any] = []
        self.weights: Weights = {}
        self._epsilon = epsilon

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and name its output. An input is such a name, or an array."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, array: Any) -> str:
        name = f"weight{len(self.weights)}"
        self.weights[name] = np.ascontiguousarray(array, np.float32)
        return name

    def pair(self, name: str) -> tuple[Any, Any]:
        return self.stored[f"{name}.weight"].T, self.stored[f"{name}.bias"]

    def dense(self, value: str, name: str) -> str:
        weight, bias = self.pair(name)
        return self.add("Add", self.add("MatMul", value, weight), bias)

    def add_and_normalise(self, value: str, skipped: str, name: str) -> str:
        inputs = value, skipped, *self.pair(f"{name}.LayerNorm")
        return self.add("SkipLayerNormalization", *inputs, domain=_FUSED, epsilon=self._epsilon)

    def look_up(self, table: str, indices: str) -> str:
        return self.add("Gather", self.stored[f"embeddings.{table}_embeddings.weight"], indices)

    def layer(self, value: str, name: str, heads: int) -> str:
        parts = [self.pair(f"{name}.attention.self.{part}") for part in ("query", "key", "value")]
        packed = [np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)]
        attended = self.add("Attention", value, *packed, domain=_FUSED, num_heads=heads)
        attended = self.dense(attended, f"{name}.attention.output.dense")
        value = self.add_and_normalise(attended, value, f"{name}.attention.output")
        wide = self.add("Gelu", self.dense(value, f"{name}.intermediate.dense"), domain=_FUSED)
        narrow = self.dense(wide, f"{name}.output.dense")
        return self.add_and_normalise(narrow, value, f"{name}.output")


def bert_graph(checkpoint: Path, config: dict[str, Any]) -> tuple[bytes, Weights]:
    """The graph, for one text with no padding, and the weights that it refers to.

    It gives each token's vector or, if the checkpoint has a classifier, its logits.
    """
    positions = config.get("position_embedding_type", "absolute")
    if (config.get("model_type"), config.get("hidden_act"), positions) != (
        "bert",
        "gelu",
        "absolute",
    ):
        raise UnsupportedFeatureError(
            "only a plain BERT model runs from safetensors; any other needs onnx/model.onnx"
        )
    graph = _Graph(checkpoint, config["layer_norm_eps"])
    tokens = graph.look_up("word", "input_ids"), graph.look_up("token_type", "token_type_ids")
    value = graph.add_and_normalise(
        graph.add("Add", *tokens), graph.look_up("position", "position_ids"), "embeddings"
    )
    for number in range(config["num_hidden_layers"]):
        value = graph.layer(value, f"encoder.layer.{number}", config["num_attention_heads"])
    if "classifier.weight" in graph.stored:
        first = graph.add("Gather", value, graph.add("Constant", value_int=0), axis=1)
        value = graph.dense(graph.add("Tanh", graph.dense(first, "pooler.dense")), "classifier")

    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, [1, "tokens"])
        for name in ("input_ids", "token_type_ids", "position_ids")
    ]
    output = helper.make_tensor_value_info(value, TensorProto.FLOAT, None)
    references = [_reference(name, array.shape) for name, array in graph.weights.items()]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "bert", inputs, [output], references),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)],
        ir_version=8,
    )
    return model.SerializeToString(), graph.weights


def _reference(name: str, shape: tuple[int, ...]) -> TensorProto:
    tensor = TensorProto(
        name=name, dims=shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
    )
    tensor.external_data.add(key="location", value=name)
    return tensor
