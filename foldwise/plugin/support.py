"""Whether we can compute a node: that is, whether the builder accepts it."""

import ctypes

from foldwise.compiler import ops
from foldwise.compiler.errors import Error
from foldwise.frontends.ggml.cgraph.library import Library, RawTensor
from foldwise.frontends.ggml.cgraph.reading import VIEWS, Reader
from foldwise.frontends.ggml.cgraph.replay import Replay, stored_type
from foldwise.frontends.ggml.cgraph.steps import Step

_MOST_ANSWERS = 4096
_SIZES, _FLAGS = RawTensor.ne.offset, RawTensor.flags.offset
_Bytes = ctypes.c_char * ctypes.sizeof(RawTensor)


class Support:
    """ggml asks several times about each node of each graph, and most layers are alike."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._answers: dict[tuple[bytes, ...], bool] = {}

    def covers(self, address: int) -> bool:
        key = (_form(address), *(_form(each) if each else b"" for each in RawTensor.from_address(address).src[:]))
        if (answer := self._answers.get(key)) is None:
            if len(self._answers) > _MOST_ANSWERS:
                self._answers.clear()
            is_view = self._library.op_name(address) in VIEWS
            answer = self._answers[key] = is_view or _builds(Reader(self._library).read_step(address))
        return answer


def _form(address: int) -> bytes:
    """A tensor's type, sizes, strides, op and parameters."""
    raw = _Bytes.from_address(address).raw
    return raw[:4] + raw[_SIZES:_FLAGS]


def _builds(step: Step | None) -> bool:
    assert step is not None
    sources = tuple(each and each._replace(memory=number, offset=0) for number, each in enumerate(step.sources))
    step = step._replace(sources=sources, result=step.result._replace(memory=len(sources), offset=0))
    try:
        replay = Replay()
        for window in step.windows:
            needed = stored_type(window.type, window.span)
            replay.add_leaf(window.memory, ops.input(str(window.memory), needed.shape, needed.dtype), window.type)
        replay.run([step])
    except Error:
        return False
    return True
