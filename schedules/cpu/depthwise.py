"""Depthwise convolution: a vector spans channels, and a few neighbouring outputs share each pixel that is loaded."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce

from tvm import tirx

from foldwise.compiler.codegen.terms import Term, is_below, least, lift, literal, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.ir.sizes import hint, is_open
from foldwise.compiler.kernels.centred import Centred
from foldwise.compiler.kernels.contractions import Contraction
from foldwise.compiler.kernels.expressions import cast, load
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.ops import Conv
from foldwise.schedules.contractions import with_groups_inside
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.staging import finishing_along_rows, runs_along_last_axis, stage
from foldwise.schedules.cpu.vectors import VectorScope

_WIDEST_WINDOW = 15  # its taps are unrolled
_MOST_INTEGER_TAPS = 2**24 // 255**2  # whose sum f32 holds exactly
_WIDE_PLANE = 32


def against_depthwise(plan: CpuPlan) -> str | None:
    kernel, (image, weights) = plan.kernel, plan.kernel.operands
    conv, (groups, depth, columns) = kernel.anchor, weights.shape
    assert isinstance(conv, Conv)
    if (depth, columns) != (math.prod(conv.kernel), 1) or is_open(groups) or groups < plan.isa.lanes:
        return "it has no vector of groups with one channel each"
    if is_open(*conv.kernel, *conv.strides, *conv.dilations) or conv.kernel[-1] > _WIDEST_WINDOW:
        return f"its window is open, or over {_WIDEST_WINDOW} wide"
    centred = [each for each in map(Centred.of, kernel.operands) if each and each.has_narrow_zero]
    if kernel.anchor_dtype is not DType.f32 and (len(centred) < 2 or depth > _MOST_INTEGER_TAPS):
        return "f32 cannot hold its sums"
    is_planar = not runs_along_last_axis(image, plan.isa.lanes) and kernel.anchor_dtype is DType.f32
    if is_planar and len(conv.image) > 1 and hint(conv.output_image[-1]) >= _WIDE_PLANE:
        return "its planes are wide enough for vectors as they lie"
    return None


def write_depthwise(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        image, weights = kernel.operands[0], with_groups_inside(plan).kernel.operands[1]
        if not runs_along_last_axis(image, plan.isa.lanes):
            image = stage(plan, image)
        _write(plan, replace(kernel, operands=(image, weights)))


def _write(plan: CpuPlan, kernel: Kernel) -> None:
    conv, (items, _, channels) = Contraction(kernel).conv, kernel.shape
    assert conv
    *outer, last = (Loop(f"output{axis}", size) for axis, size in enumerate(conv.output_image))
    item, width = Loop("item", items), min(2, channels // plan.isa.lanes) * plan.isa.lanes
    run = plan.knob("run", sorted((6, 5, 4), key=lambda count: 0 if is_open(last.extent) else -last.extent % count))
    taps = math.prod(conv.kernel)
    counts = [items, *(each.extent for each in outer), -(-last.extent // run)]
    with (
        plan.phase(plan.workers_for(hint(kernel.loop.extent) * taps / plan.isa.lanes)) as (scope, team),
        team.loops(scope.function, counts) as (*counters, number),
    ):
        function, first = scope.function, scope.function.bind(number * run)
        for loop, counter in zip((item, *outer), counters, strict=True):
            scope = scope.at(loop, counter)
        sums, place, lane = function.local("sums", DType.f32, run * width), Loop("place", run), Loop("lane", width)
        start = Loop("first_channel", channels - width + 1)
        with function.loop(-(-channels // width), "channels") as vector:
            scope = scope.at(start, least(vector * width, channels - width)).across(lane, 0, width)
            some = start.index + lane.index
            for n, total in enumerate(_sums(scope, kernel, item, outer, first, run, some, width)):
                scope.write(sums, lane.index + n * width, total)
            with function.loop(least(run, lift(last.extent) - first), "place") as n:
                total = cast(load(sums, flat([place, lane])), kernel.anchor_dtype)
                store = kernel.finish(total, item.index, flat([*outer, last]), some)
                scope.at(place, n).at(last, first + n).store(store)


def _sums(
    scope: VectorScope,
    kernel: Kernel,
    item: Loop,
    outer: list[Loop],
    first: Term,
    run: int,
    channel: Index,
    width: int,
) -> list[Term]:
    """Those of the `run` outputs from `first` on. Padding is multiplied too, since a weight may not be finite."""
    conv, (image, weights) = kernel.anchor, kernel.operands
    assert isinstance(conv, Conv)
    function, (*_, window) = scope.function, conv.windows
    zeros = spread(literal(0, DType.f32), width)
    totals = [function.variable(zeros) for _ in range(run)]
    taps = [Loop(f"tap{axis}", size) for axis, size in enumerate(conv.kernel[:-1])]
    pixels = [Loop(f"pixel{axis}", size) for axis, size in enumerate(conv.image)]
    pixel = cast(image.at(item.index, flat(pixels), channel), DType.f32)
    readers = defaultdict[int, list[tuple[int, int]]](list)
    for output, tap in itertools.product(range(run), range(window.size)):
        readers[output * window.stride + tap * window.dilation].append((output, tap))
    with scope.over(*taps) as scope:
        inside = []
        for row, step, each, along in zip(outer, taps, conv.windows, pixels, strict=False):
            at = function.bind(scope.index(row.index * each.stride + step.index * each.dilation - each.padding[0]))
            inside.append(is_below(at, along.extent))
            scope = scope.at(along, at)
        for offset, pairs in sorted(readers.items()):
            at = function.bind(first * window.stride + lift(offset - window.padding[0]))
            value = function.variable(zeros)
            with function.when(reduce(tirx.And, inside, is_below(at, pixels[-1].extent))):
                value.set(scope.at(pixels[-1], at).value(pixel))
            for output, tap in pairs:
                weight = cast(weights.at(channel, flat(taps) * window.size + tap, Index()), DType.f32)
                totals[output].set(scope.arithmetic.fma(value.get(), scope.value(weight), totals[output].get()))
    return [total.get() for total in totals]
