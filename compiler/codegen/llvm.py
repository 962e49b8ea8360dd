"""From TIR to machine code, by TVM's LLVM back end. No C compiler or linker is involved."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import ir, tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.terms import Term, i64
from foldwise.compiler.ir import DType
from foldwise.compiler.kernels.compiled import Phase
from foldwise.compiler.kernels.expressions import Buffer

_TABLE = Buffer("table", DType.i64, 2**31)
_BASES = Buffer("bases", DType.i64, 2**31)


def llvm_target(architecture: str, cpu: str) -> Any:
    system = tvm.target.codegen.llvm_get_system_triple().partition("-")[2]
    target = tvm.target.Target({"kind": "llvm", "mtriple": f"{architecture}-{system}", "mcpu": cpu, "opt-level": 2})
    return target.with_host(target)


def build(functions: Mapping[str, Any], target: Any) -> Any:
    module = tvm.IRModule({name: function.with_attr("target", target) for name, function in functions.items()})
    return tvm.get_global_func("target.build.llvm")(module, target)


def object_code(module: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        module.write_to_file(str(path))
        return path.read_bytes()


def assembly(module: Any) -> str:
    """Without the debugging information, which is most of it."""
    code = re.split(r"\n\s*\.section\s+\.debug", module.inspect_source("asm"))[0]
    return re.sub(r"^\s*(\.Ltmp\d+:|\.(cfi_|loc|file).*)\n", "", code, flags=re.MULTILINE) + "\n"


def c_function(symbol: str, function: Function, parameters: Sequence[Term]) -> Any:
    """`int symbol(pointers..., parameters...)`, whose pointers do not overlap."""
    function.add(tirx.Return(tirx.const(0, "int32")))
    code = tirx.PrimFunc([*function.pointers.values(), *parameters], function.body(), ir.PrimType("int32"))
    return code.with_attr({"global_symbol": symbol, "tirx.noalias": True})


def entry_point(phases: Sequence[Phase], target: Any) -> dict[str, Any]:
    """`run(table, bases, first, last)`, which runs those launches of the table that `runtime.cpu` describes."""
    function, parameters = Function(), [tirx.Var(name, "int64") for name in ("table", "bases", "first", "last")]
    table, bases, first, last = parameters
    function.alias(_TABLE, table)
    with function.span(first, last, "launch") as launch:
        record = function.bind(function.read(_TABLE, launch))
        workers = function.bind(function.read(_TABLE, record + 1))
        with function.when(workers > 1), function.loop(workers, "worker", tirx.ForKind.PARALLEL) as worker:
            function.evaluate(tirx.call_extern("int32", "dispatch", table, bases, record, worker))
        with function.otherwise():
            function.evaluate(tirx.call_extern("int32", "dispatch", table, bases, record, i64(0)))
    attributes = {"global_symbol": "run", "target": target, "tirx.is_entry_func": True}
    module = tvm.IRModule({"run": tirx.PrimFunc(parameters, function.body()).with_attr(attributes)})
    for lower in (tirx.transform.MakePackedAPI(), tirx.transform.LowerTVMBuiltin(), tirx.transform.LowerIntrin()):
        module = lower(module)
    return {"run": module["run"], "dispatch": _dispatch(phases)}


def _dispatch(phases: Sequence[Phase]) -> Any:
    function, parameters = Function(), [tirx.Var(name, "int64") for name in ("table", "bases", "record", "worker")]
    table, bases, record, worker = parameters
    function.alias(_TABLE, table)
    function.alias(_BASES, bases)

    def pointer(number: int) -> Term:
        base, offset = (function.read(_TABLE, record + 2 + 2 * number + field) for field in (0, 1))
        return tirx.reinterpret("handle", function.read(_BASES, base) + offset)

    def choose(low: int, high: int) -> None:
        if high - low == 1:
            pointers = map(pointer, range(len(phases[low].buffers)))
            function.evaluate(tirx.call_extern("int32", phases[low].symbol, *pointers, worker))
            return
        with function.when(function.read(_TABLE, record) < (low + high) // 2):
            choose(low, (low + high) // 2)
        with function.otherwise():
            choose((low + high) // 2, high)

    choose(0, len(phases))
    return c_function("dispatch", function, parameters)
