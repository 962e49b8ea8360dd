"""Which ops, in which opsets, can be imported."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import onnx
from onnx import NodeProto
from onnx.defs import OpSchema

from foldwise.compiler.errors import FormatError, UnsupportedError
from foldwise.frontends.onnx import contrib
from foldwise.frontends.onnx.operators import CONVERTERS
from foldwise.frontends.onnx.reading import StoredModel, domain_of, node_label, read_opsets

NEWEST_OPSET = 29
_DEEPEST_NESTING = 64
# ONNX Runtime writes these into models of any opset, in the form that this one later gave them.
_WRITTEN_BEFORE = {"LayerNormalization": 17}

# Ops that are imported by inlining the function body that ONNX defines them with.
INLINED = (
    "AffineGrid",
    "Attention",
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "LinearAttention",
    "NegativeLogLikelihoodLoss",
    "Pack",
    "RotaryEmbedding",
    "SequenceMap",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
    "Unpack",
)


@cache
def find_schema(op_type: str, opset: int) -> OpSchema | None:
    """The form that a standard op has in `opset`."""
    if not isinstance(op_type, str) or not 0 < opset < 2**31:
        return None
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def supported_schema(node: NodeProto, opsets: Mapping[str, int]) -> OpSchema | None:
    domain = domain_of(node)
    own = contrib.SCHEMAS.get(contrib.full_name(domain, node.op_type))
    if domain or own:
        return own if own and own.domain == domain else None
    if not (node.op_type in CONVERTERS or node.op_type in INLINED):
        return None
    schema = find_schema(node.op_type, max(opsets.get("", 0), _WRITTEN_BEFORE.get(node.op_type, 0)))
    oldest = find_schema(node.op_type, CONVERTERS[node.op_type].since) if node.op_type in CONVERTERS else None
    return None if schema and oldest and schema.since_version < oldest.since_version else schema


def describe_op(node: NodeProto, opsets: Mapping[str, int]) -> str:
    if domain_of(node):
        return f"{node.domain}.{node.op_type}"
    is_known = node.op_type in CONVERTERS or node.op_type in INLINED
    return f"{node.op_type} of opset {opsets.get('', 0)}" if is_known else str(node.op_type)


def check_support(model: StoredModel) -> None:
    """Refuse a model with one message that names all that is missing."""
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if model.opsets.get("", 0) > newest:
        raise UnsupportedError(
            f"opset {model.opsets['']} is not supported; the newest is {newest}",
            hint="export the model for an older opset",
            location=model.name,
        )
    missing: dict[str, list[str]] = {}
    for op, label in _missing_ops(model, model.graph.node, model.opsets, (), set()):
        missing.setdefault(op, []).append(label)
    if missing:
        lines = "".join(f"\n  {op}, at {', '.join(labels)}" for op, labels in missing.items())
        raise UnsupportedError(f"the model uses ops that are not supported:{lines}", location=model.name)


def _missing_ops(
    model: StoredModel, nodes: Sequence[NodeProto], opsets: Mapping[str, int], path: tuple[str, ...], checked: set[int]
) -> Iterator[tuple[str, str]]:
    """Each op with its node, in subgraphs and functions too. `checked` holds the functions that are done."""
    if len(path) > _DEEPEST_NESTING:
        raise FormatError(
            f"functions call themselves, or are nested more than {_DEEPEST_NESTING} deep",
            location=f"{model.name}:{path[0]}",
        )
    for position, node in enumerate(nodes):
        inner = (*path, node_label(node, position))
        if (function := model.function_of(node)) is None:
            if supported_schema(node, opsets) is None:
                yield describe_op(node, opsets), "/".join(inner)
        elif id(function) not in checked:
            yield from _missing_ops(
                model, function.node, {**opsets, **read_opsets(function.opset_import)}, inner, checked
            )
            checked.add(id(function))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _missing_ops(model, attribute.g.node, opsets, inner, checked)
