"""Softmax and the norms."""

from foldwise.compiler import ops
from foldwise.compiler.errors import SizesDiffer
from foldwise.compiler.ir import Constant, Node
from foldwise.compiler.nn import normalization, reductions
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.nn.search import arg_extreme
from foldwise.frontends.onnx import idioms
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.operators.shapes import as_matrix, distinct_axes
from foldwise.frontends.onnx.reading import read_dtype


def _hardmax(x: Node, axis: int) -> Node:
    winner = arg_extreme("max", x, axis, keep=True)
    return ops.cast(ops.apply("eq", winner, ops.iota(x.shape, axis)), x.dtype)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(call: Call, x: Node) -> Node:
    axis = ops.axis_of(x, call["axis"])
    # Before opset 13 these work on all the axes from `axis` on.
    rows, axis = (as_matrix(x, axis), 1) if call.version < 13 and axis < x.rank - 1 else (x, axis)
    match call.schema.name:
        case "Softmax":
            return ops.reshape(normalization.softmax(rows, axis), x.shape)
        case "LogSoftmax":
            return ops.reshape(normalization.log_softmax(rows, axis), x.shape)
    return ops.reshape(_hardmax(rows, axis), x.shape)


def _affine(y: Node, scale: Node, bias: Node | None) -> Node:
    y = ops.mul(y, ops.broadcast(ops.cast(scale, y.dtype), y.shape))
    return y if bias is None else ops.add(y, ops.broadcast(ops.cast(bias, y.dtype), y.shape))


def _variance(x: Node, mean: Node, axes: list[int]) -> Node:
    return reductions.mean_square(ops.sub(x, mean), axes)


@converts("LayerNormalization")
def layer_norm(call: Call, x: Node, scale: Node, bias: Node | None = None) -> list[Node]:
    wide, axes = widen(x), list(range(ops.axis_of(x, call["axis"]), x.rank))
    y = ops.cast(_affine(normalization.layer_norm(wide, axes, call["epsilon"]), scale, bias), x.dtype)
    if call.output_count == 1:
        return [y]
    mean = reductions.mean(wide, axes)
    inverse_deviation = ops.div(1, ops.apply("sqrt", ops.add(_variance(wide, mean, axes), call["epsilon"])))
    return [y, *(ops.cast(each, read_dtype(call["stash_type"])) for each in (mean, inverse_deviation))]


@converts("RMSNormalization")
def rms_norm(call: Call, x: Node, scale: Node) -> Node:
    axes = range(ops.axis_of(x, call["axis"]), x.rank)
    return ops.cast(_affine(normalization.rms_norm(widen(x), axes, call["epsilon"]), scale, None), scale.dtype)


@converts("BatchNormalization", limits="training only from opset 14")
def batch_norm(call: Call, x: Node, scale: Node, bias: Node, mean: Node, variance: Node) -> list[Node]:
    wide = widen(x) if x.rank > 1 else ops.reshape(widen(x), (x.size, 1))
    if not call.get("spatial", 1):  # each element of a sample has parameters of its own
        wide = ops.merge_axes(wide, 1, wide.rank - 1)
        scale, bias, mean, variance = (ops.reshape(each, [each.size]) for each in (scale, bias, mean, variance))
    running = []
    if call.get("training_mode"):
        axes = [0, *range(2, wide.rank)]
        centre = reductions.mean(wide, axes)
        current = [ops.reshape(each, mean.shape) for each in (centre, _variance(wide, centre, axes))]
        for old, new in zip((mean, variance), current, strict=True):
            mixed = ops.add(ops.mul(ops.cast(old, new.dtype), call["momentum"]), ops.mul(new, 1 - call["momentum"]))
            running.append(ops.cast(mixed, old.dtype))
        mean, variance = current
    y = normalization.scale_and_shift(normalization.batch_norm(wide, mean, variance, call["epsilon"]), scale, bias, [1])
    return [ops.cast(ops.reshape(y, x.shape), x.dtype), *running]


@converts("InstanceNormalization")
def instance_norm(call: Call, x: Node, scale: Node, bias: Node) -> Node:
    groups = x.type.extent(1)
    return ops.reshape(_group_norm(call, idioms.before_grouping(x), groups, scale, bias, groups), x.shape)


@converts("GroupNormalization")
def group_norm(call: Call, x: Node, scale: Node, bias: Node) -> Node:
    groups = call["num_groups"]
    return _group_norm(call, x, groups, scale, bias, groups if call.version < 21 else x.type.extent(1))


def _group_norm(call: Call, x: Node, groups: int, scale: Node, bias: Node, parameter_count: int) -> Node:
    """There is a scale and a bias for each group, or for each channel."""
    if not scale.shape == bias.shape == (parameter_count,):
        message = f"the norm needs {parameter_count} scales and biases, but found {scale.type} and {bias.type}"
        raise SizesDiffer(message, [(parameter_count, each.size) for each in (scale, bias)])

    def per_channel(parameter: Node, neutral: int) -> Node | None:
        if isinstance(parameter.op, Constant) and (parameter.op.array == neutral).all():
            return None
        return ops.repeat(parameter, [x.shape[1] // parameter_count])

    y = normalization.group_norm(widen(x), groups, call["epsilon"])
    return ops.cast(normalization.scale_and_shift(y, per_channel(scale, 1), per_channel(bias, 0), [1]), x.dtype)


@converts("MeanVarianceNormalization")
def mean_variance_norm(call: Call, x: Node) -> Node:
    """Before opset 29, ONNX's body takes the squared mean from the mean square, which may leave less than 0."""
    wide, axes = widen(x), distinct_axes(call["axes"] or range(x.rank), x.rank)
    centred = ops.sub(wide, reductions.mean(wide, axes))
    deviation = ops.apply("sqrt", reductions.mean_square(centred, axes))
    return ops.cast(ops.div(centred, ops.add(deviation, call.get("epsilon", 1e-9))), x.dtype)


@converts("LpNormalization")
def lp_norm(call: Call, x: Node) -> Node:
    wide = widen(x)
    norm = (reductions.l1 if call.choice("p", 2, 1) == 1 else reductions.l2)(wide, [call["axis"]], keep=True)
    return ops.cast(ops.select(ops.apply("eq", norm, 0), 0, ops.div(wide, norm)), x.dtype)


@converts("LRN")
def local_response_norm(call: Call, x: Node) -> Node:
    wide, size = widen(x), call["size"]
    neighbours = ops.unfold(ops.mul(wide, wide), 1, ops.Window(size, padding=((size - 1) // 2, size // 2)))
    energy = ops.add(ops.mul(ops.reduce("add", neighbours, [1]), call["alpha"] / size), call["bias"])
    return ops.cast(ops.div(wide, ops.apply("pow", energy, call["beta"])), x.dtype)
