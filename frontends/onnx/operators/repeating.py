"""A Loop or a Scan that a script repeats, because its data says when it ends or what shapes it has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from foldwise.compiler import ops
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir import DType, Node, Shape, TensorType
from foldwise.compiler.ir.script import CONDITION
from foldwise.compiler.location import current_location
from foldwise.compiler.passes.cutting import Event, Result
from foldwise.frontends.onnx.call import Call, Context, as_tensor
from foldwise.frontends.onnx.routines import Body, Enclosure
from foldwise.frontends.onnx.values import Appended, JoinedList, TensorList, Value


@dataclass
class _Carried:
    name: str
    initial: Value
    varying: set[int] = field(default_factory=set)
    """The axes that differ from round to round: of a tensor, or of the items that are appended to a sequence."""


Round = Callable[[Context, Enclosure, Node, list[Value]], list[Value]]
"""From its number and the carried values: whether to go on, the next carried values, and the rows to stack."""


def repeated_loop(
    call: Call, trips: Node | None, condition: Node | None, initial: Sequence[Value], one_round: Round, stacks: int
) -> list[Value]:
    return _Loop(call, trips, condition, initial, one_round, stacks).results()


class _Loop:
    def __init__(
        self, call: Call, trips: Node | None, condition: Node | None, initial: Sequence[Value], run: Round, stacks: int
    ) -> None:
        if any(not isinstance(each, Node) and each != TensorList(()) for each in initial):
            raise UnsupportedError("a loop of unknown length can carry a sequence only if that starts empty")
        self._call, self._decider, self._run = call, call.context.open_decider, run
        self._trips, self._condition = (x and ops.reshape(x, ()) for x in (trips, condition))
        self._round = _Carried(self._decider.new_name(), ops.constant(0, DType.i64))
        self._carried = [_Carried(self._decider.new_name(), each) for each in initial]
        self._stacked = [self._decider.new_name() for _ in range(stacks)]

    def results(self) -> list[Value]:
        body = self._body()
        operands = {each.name: each.initial for each in (self._round, *self._carried) if isinstance(each.initial, Node)}
        go_on = self._condition or ops.constant(True)
        go_on = ops.apply("and", go_on, ops.apply("lt", 0, self._trips)) if self._trips else go_on
        results, outside = {}, cache(lambda size: self._decider.new_size())
        for name, inside in body.routine.signature.outputs.items():
            known = list(map(body.outer_size, inside.shape))
            shape = [outside(size) if each is None else each for each, size in zip(known, inside.shape, strict=True)]
            if name in operands:
                varying = next(each.varying for each in (self._round, *self._carried) if each.name == name)
                before = operands[name].shape
                shape = [outside((name, axis)) if axis in varying else size for axis, size in enumerate(before)]
            elif name != CONDITION:
                operands[name] = ops.full((0, *(0 if each is None else each for each in known[1:])), 0, inside.dtype)
                shape[0] = outside(("rows", inside.shape[0]))
            if name != CONDITION:
                results[name] = Result(name, TensorType(inside.dtype, tuple(shape)))()
        operands |= {CONDITION: go_on, **body.operands}
        for each in operands.values():
            self._decider.check_is_not_traced(each)
        self._decider.events.append(
            Event(operands, [body.sizes], current_location(), "repeat", [body.routine], results)
        )
        return [*(_last_value(each, results) for each in self._carried), *(results[name] for name in self._stacked)]

    def _body(self) -> Body:
        """It is imported again until it has an open size for each axis that a round changes."""
        while True:
            body, is_settled = self._call.context.enclose(self._one_round), True
            before, after = body.routine.signature.inputs, body.routine.signature.outputs
            for each in (each for each in self._carried if isinstance(each.initial, Node)):
                old, new = before[each.name], after[each.name]
                if (old.dtype, old.rank) != (new.dtype, new.rank):
                    raise UnsupportedError(f"a round makes {new} of {old}")
                changed = {axis for axis in range(old.rank) if old.shape[axis] != new.shape[axis]}
                is_settled &= changed <= each.varying
                each.varying |= changed
            if is_settled:
                return body

    def _one_round(self, inner: Context, enclosure: Enclosure) -> dict[str, Node]:
        def declared(each: _Carried) -> Value:
            if not isinstance(x := each.initial, Node):
                return Appended(each.name)
            sizes = (
                enclosure.decider.new_size() if n in each.varying else enclosure.size(x.shape[n]) for n in range(x.rank)
            )
            return enclosure.declare(each.name, x.dtype, tuple(sizes))

        number = as_tensor(declared(self._round))
        proceed, *results = self._run(inner, enclosure, number, list(map(declared, self._carried)))
        go_on = ops.reshape(as_tensor(proceed), ())
        if not self._trips and not enclosure.decider.sources(go_on) and not go_on.is_open and inner.value(go_on):
            raise UnsupportedError("this loop has no count and its condition stays true, so it would never end")
        following = ops.add(number, 1)
        if self._trips:
            go_on = ops.apply("and", go_on, ops.apply("lt", following, enclosure.capture(self._trips)))
        outputs = {CONDITION: go_on, self._round.name: following}
        for each, value in zip(self._carried, results, strict=False):
            is_tensor = isinstance(each.initial, Node)
            outputs |= {each.name: as_tensor(value)} if is_tensor else _appended_rows(each, value, enclosure)
        rows = (ops.merge_axes(as_tensor(y), 0, 0) for y in results[len(self._carried) :])
        return outputs | dict(zip(self._stacked, rows, strict=True))


def _appended_rows(sequence: _Carried, value: Value, enclosure: Enclosure) -> dict[str, Node]:
    if not (isinstance(value, Appended) and value.origin == sequence.name and value.items):
        raise UnsupportedError("a loop of unknown length can only append to a sequence")
    shapes: list[Shape] = [item.shape for item in value.items]
    by_axis = enumerate(zip(*shapes, strict=True))
    sequence.varying = {n for n, sizes in by_axis if len(set(sizes)) > 1 or enclosure.outer_size(sizes[0]) is None}
    joined = JoinedList.of(value.items, sequence.varying)
    return {sequence.name: joined.rows} | ({f"{sequence.name} lengths": joined.lengths} if joined.lengths else {})


def _last_value(each: _Carried, results: dict[str, Node]) -> Value:
    if isinstance(each.initial, Node):
        return results[each.name]
    return JoinedList(results[each.name], min(each.varying, default=0), results.get(f"{each.name} lengths"))
