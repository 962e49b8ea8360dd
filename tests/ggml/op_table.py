"""The table of ops in docs/ggml.md. `python -m tests.ggml.op_table` rewrites it.

A function is listed under an op only if a case calls it in real ggml, and ggml makes a node of that op.
"""

import textwrap
from collections import defaultdict

from benchmarks import native_ggml
from foldwise.frontends import ggml
from tests.ggml.cases import FAMILIES
from tests.support import REPOSITORY

PAGE = REPOSITORY / "docs" / "ggml.md"
MARKER = "<!-- From here on, this page is written by `python -m tests.ggml.op_table`. -->\n"
SEVERAL = "several ops"


class Recorder(native_ggml.Graph):
    """Notes the op that each builder function makes."""

    def __init__(self):
        super().__init__()
        self.op_of = {}

    def __getattr__(self, name):
        function, library = super().__getattr__(name), native_ggml.library()

        def recorded(*arguments):
            before = library.used_mem(self._nodes)
            result = function(*arguments)
            is_one_node = library.used_mem(self._nodes) - before == library.tensor_overhead()
            self.op_of[name] = family(library.op_desc(result).decode()) if is_one_node else SEVERAL
            return result

        return recorded


def members(enum):
    return [name.upper() for name in native_ggml.library().enum(enum) if name != "count"]


def family(description):
    """ggml describes a UNARY or a GLU node by its function."""
    return next((op for op in ("UNARY", "GLU") if description in members(f"{op.lower()}_op")), description)


def functions_by_op():
    functions = defaultdict(list, NONE=["constant", "input", "new_tensor", "state"])
    with Recorder() as graph:
        for cases in FAMILIES.values():
            for case in cases:
                if case.in_ggml:
                    case.build_in_ggml(graph)
    for name, op in sorted(graph.op_of.items()):
        functions[op].append(name)
    return dict(functions)


def others(functions):
    return sorted(set(ggml.__all__).difference(*functions.values(), ["Tensor"]))


def listed(names):
    plain = [name for name in names if not name.endswith("_inplace")]
    return ", ".join(f"`{name}`" + ("†" if f"{name}_inplace" in names else "") for name in plain)


def table():
    functions, every_op = functions_by_op(), members("op")
    covered = [op for op in every_op if op in functions]
    lines = [
        f"The builder covers {len(covered)} of the {len(every_op)} ops of ggml {native_ggml.version()}.",
        "A function marked † also has an `_inplace` form.",
        "",
        "| ggml's op | Functions |",
        "|---|---|",
        *(f"| {op} | {listed(functions[op])} |" for op in (*covered, SEVERAL)),
        f"| no op of this version | {listed(others(functions))} |",
        "",
        textwrap.fill(f"Not covered: {', '.join(op for op in every_op if op not in functions)}.", 120),
    ]
    return "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    prose = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    PAGE.write_text(prose + MARKER + table(), encoding="utf-8")
