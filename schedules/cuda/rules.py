"""The GPU's schedule rules, in the order in which they are asked."""

from foldwise.compiler.ops import Argsort, Attention, Conv, Scan, Scatter, Suppress
from foldwise.schedules.contractions import CONTRACTIONS
from foldwise.schedules.cuda import attention, matmul, nests, ordered, reductions, transposes
from foldwise.schedules.cuda.plan import CudaPlan
from foldwise.schedules.plan import FindingRule, Rule, Rules

RULES: Rules[CudaPlan] = (
    Rule("depthwise", Conv, matmul.write_depthwise, matmul.against_depthwise),
    Rule("matrix-vector", CONTRACTIONS, matmul.write_dot_products, matmul.against_matrix_vector),
    Rule("tensor-cores", CONTRACTIONS, matmul.write_tensor_cores, matmul.against_tensor_cores),
    Rule("tiled", CONTRACTIONS, matmul.write_tiled, matmul.against_tiles),
    Rule("direct", CONTRACTIONS, matmul.write_dot_products),
    Rule("attention", Attention, attention.write_attention),
    Rule("scan", Scan, ordered.write_scan),
    Rule("scatter", Scatter, ordered.write_scatter),
    Rule("argsort", Argsort, ordered.write_argsort),
    Rule("suppress", Suppress, ordered.write_suppress),
    Rule("rows", object, reductions.write_rows, reductions.against_rows),
    FindingRule("transpose", object, transposes.write_transpose, transposes.find),
    Rule("threads", object, nests.write_kernel),
)
