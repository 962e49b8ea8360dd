import threading
import time

from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Loop
from foldwise.compiler.kernels.expressions import Position, Reduction, call


def test_two_threads_that_ask_for_loops_do_not_deadlock():
    """Kernels compile on several threads. One goes from a call into a reduction, and the other the opposite way."""
    row, column, has_started = Loop("row", 2), Loop("column", 3), threading.Event()

    class Slow:
        dtype = DType.i64

        @property
        def loops(self):
            has_started.set()
            time.sleep(0.1)
            return frozenset()

    def total():
        return Reduction(DType.i64, "add", (column,), args=(Position(DType.i64, row.index + column.index),))

    found, threads = [], []
    for expr in (call("add", Slow(), total()), total()):
        threads.append(threading.Thread(target=lambda expr=expr: found.append(expr.loops), daemon=True))
        threads[-1].start()
        has_started.wait()
    for thread in threads:
        thread.join(30)
    assert found == [{row}, {row}]
