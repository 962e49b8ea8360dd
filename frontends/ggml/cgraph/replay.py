"""Runs steps through the builder."""

from collections.abc import Iterable, Mapping

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph, Node, TensorType
from foldwise.frontends.ggml import indexing, leaves, views
from foldwise.frontends.ggml.cgraph.call import Call
from foldwise.frontends.ggml.cgraph.calls import values_of
from foldwise.frontends.ggml.cgraph.steps import Step, Window
from foldwise.frontends.ggml.tensor import Tensor, persistent, quantised, state_updates
from foldwise.frontends.ggml.types import dtype_of, is_quantised


def stored_type(type: str, nbytes: int) -> TensorType:
    """Of a flat memory."""
    dtype = DType.u8 if is_quantised(type) else dtype_of(type)
    return TensorType(dtype, (nbytes // dtype.itemsize,))


class Replay:
    def __init__(self) -> None:
        self._memories: dict[int, Tensor] = {}
        self._leaves: list[Node] = []

    def add_leaf(self, memory: int, node: Node, type: str, name: str = "") -> None:
        """`node` is what the memory holds at first: its elements or, for a quantised type, its bytes."""
        tensor = quantised(node, type, name) if is_quantised(type) else Tensor(node, name)
        self._memories[memory] = persistent(tensor) if node.op.keyword == "state" else tensor
        self._leaves.append(node)

    def look(self, window: Window) -> Tensor:
        return views.view(self._memories[window.memory], window.ne, window.nb, window.offset)

    def contents(self, memory: int) -> Node:
        return self._memories[memory].node

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            call = Call(step, [each and self.look(each) for each in step.sources])
            if step.op == "SET_ROWS":
                indexing.set_rows(self.look(step.result), call[0], call[1])
                call.require_all_read()
            else:
                self._write(step.result, values_of(call))

    def graph(self, outputs: Mapping[str, Node]) -> Graph:
        """With no outputs, the graph only updates its states."""
        updates = state_updates(self._memories.values())
        return Graph(outputs or {"nothing": ops.full((0,), 0, DType.f32)}, self._leaves, updates)

    def _write(self, window: Window, values: Tensor) -> None:
        if window.memory not in self._memories:
            if window.is_dense:
                self._memories[window.memory] = views.cast(views.cont(values, window.ne), window.type)
                return
            self._memories[window.memory] = leaves.new_tensor(window.type, stored_type(window.type, window.span).shape)
        indexing.cpy(values, self.look(window))
