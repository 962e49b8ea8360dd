"""From kernels' expressions to TIR, for any target.

Schedules write TIR that is ready for TVM's code generators, and none of TVM's lowering passes runs on it. Those
passes simplify floats as if they were real numbers (`x - x` becomes 0), and they take longer than LLVM does.
"""
