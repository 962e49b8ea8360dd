"""Pooling the regions of interest that a detector proposes."""

import math
from functools import partial

from foldwise.compiler import ops
from foldwise.compiler.errors import FormatError, ShapeError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import regions
from foldwise.compiler.nn.precision import widen
from foldwise.frontends.onnx.call import Call, converts


@converts("RoiAlign")
def roi_align(call: Call, x: Node, rois: Node, images: Node) -> Node:
    if (samples := call["sampling_ratio"]) < 0:
        raise FormatError(f"RoiAlign needs a sampling_ratio that is not negative, but found {samples}")
    is_centred = call.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel") == "half_pixel"
    boxes = ops.sub(ops.mul(widen(rois), call["spatial_scale"]), 0.5 * is_centred)
    function = "mean" if call.choice("mode", "avg", "max") == "avg" else "max"
    bins = call["output_height"], call["output_width"]
    return regions.align(
        x, boxes, images, bins, function, samples, -math.inf if is_centred else 1, partial(_taps, call)
    )


@converts("MaxRoiPool")
def max_roi_pool(call: Call, x: Node, rois: Node) -> Node:
    if rois.rank != 2 or rois.shape[1] != 5:
        raise ShapeError(f"MaxRoiPool needs rows of an image's index and 4 coordinates, but found {rois.type}")
    images = ops.cast(ops.merge_axes(ops.narrow(rois, 1, 0, 1), 0, 2), DType.i64)
    boxes = ops.mul(widen(ops.narrow(rois, 1, 1, 4)), call["spatial_scale"])
    return regions.max_pool(x, boxes, images, call["pooled_shape"], partial(_taps, call))


def _taps(call: Call, count: Node) -> int:
    size: int = call.context.value(count, usual=2).item()
    return size
