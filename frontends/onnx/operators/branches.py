"""If: the branch that is taken where the import can tell, and otherwise both."""

from collections.abc import Sequence
from functools import cache

from foldwise.compiler.errors import Error, UnsupportedError
from foldwise.compiler.ir import Node, TensorType
from foldwise.compiler.ir.script import CONDITION
from foldwise.compiler.ir.sizes import OpenSizeError, symbols_of
from foldwise.compiler.location import current_location
from foldwise.compiler.ops.recurrence import VariesByStep
from foldwise.compiler.passes.cutting import Event, Result
from foldwise.frontends.onnx.call import Call, as_tensor, converts
from foldwise.frontends.onnx.deciding import NeedsCall
from foldwise.frontends.onnx.routines import Body
from foldwise.frontends.onnx.values import Value


@converts("If")
def branch(call: Call, condition: Node) -> Sequence[Value]:
    """A comparison of the inputs' sizes is taken to go the usual way, which keeps a model one graph."""
    if not isinstance(decision := _decision(call), Error):
        return call.context.run(call["then_branch" if decision else "else_branch"], [])
    try:
        return _both_branches(call, condition)
    except VariesByStep:
        raise
    except Error as error:
        decision.hint = f"its branches cannot both be built: {error}"
        raise decision from None


def _decision(call: Call) -> bool | Error:
    """Or why the import cannot tell."""
    try:
        return bool(call.scalar("cond"))
    except NeedsCall as error:
        return error
    except OpenSizeError as error:
        if error.margin is None or call.context.decider.is_measured(error.margin):
            return error
        raise


def _both_branches(call: Call, condition: Node) -> list[Node]:
    decider = call.context.open_decider
    decider.check_is_not_traced(condition)
    names = [decider.new_name() for _ in call["then_branch"].output]

    def body_of(attribute: str) -> Body:
        return call.context.enclose(
            lambda inner, _: dict(zip(names, map(as_tensor, inner.run(call[attribute], [])), strict=True))
        )

    arms = body_of("then_branch"), body_of("else_branch")

    @cache
    def merged(*sizes: int) -> int:
        first, second = (arm.outer_size(size) for arm, size in zip(arms, sizes, strict=True))
        if first is not None and first == second:
            return first
        size = decider.new_size()
        if any(arm.may_be_empty(each) for arm, each in zip(arms, sizes, strict=True)):
            decider.counts |= symbols_of(size)
        return size

    results = {}
    for name in names:
        first, second = (arm.routine.signature.outputs[name] for arm in arms)
        if (first.dtype, first.rank) != (second.dtype, second.rank):
            raise UnsupportedError(f"one gives {first} where the other gives {second}")
        results[name] = Result(name, TensorType(first.dtype, tuple(map(merged, first.shape, second.shape))))()
    operands = {CONDITION: condition, **arms[0].operands, **arms[1].operands}
    sizes, routines = [arm.sizes for arm in arms], [arm.routine for arm in arms]
    decider.events.append(Event(operands, sizes, current_location(), "branch", routines, results))
    return list(results.values())
