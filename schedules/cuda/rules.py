"""The GPU's schedule rules, in the order in which they are asked."""

from foldwise.compiler.ops import Argsort, Attention, Scan, Scatter
from foldwise.schedules.contractions import is_contraction
from foldwise.schedules.cuda import attention, matmul, nests, ordered, reductions, transposes
from foldwise.schedules.cuda.plan import CudaPlan
from foldwise.schedules.plan import FindingRule, Rule, Rules, anchored_by

RULES: Rules[CudaPlan] = (
    Rule("depthwise", matmul.is_depthwise, matmul.write_depthwise),
    Rule("matrix-vector", matmul.is_matrix_vector, matmul.write_dot_products),
    Rule("tensor-cores", matmul.suits_tensor_cores, matmul.write_tensor_cores),
    Rule("tiled", matmul.suits_tiles, matmul.write_tiled),
    Rule("direct", is_contraction, matmul.write_dot_products),
    Rule("attention", anchored_by(Attention), attention.write_attention),
    Rule("scan", anchored_by(Scan), ordered.write_scan),
    Rule("scatter", anchored_by(Scatter), ordered.write_scatter),
    Rule("argsort", anchored_by(Argsort), ordered.write_argsort),
    Rule("rows", reductions.has_rows, reductions.write_rows),
    FindingRule("transpose", transposes.find, transposes.write_transpose),
    Rule("threads", lambda plan: True, nests.write_kernel),
)
