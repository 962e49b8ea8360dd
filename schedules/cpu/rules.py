"""The CPU's schedule rules, in the order in which they are asked."""

from foldwise.compiler.ops import Argsort, Attention, Conv, Matmul, Scan, Scatter, Suppress, TopK
from foldwise.schedules.contractions import CONTRACTIONS
from foldwise.schedules.cpu import (
    attention,
    bf16,
    depthwise,
    integers,
    matmul,
    nests,
    ordered,
    quantised,
    streamed_attention,
    winograd,
)
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.plan import FindingRule, Rule, Rules

RULES: Rules[CpuPlan] = (
    Rule("int8", Matmul, quantised.write_quantised, quantised.against_integers),
    FindingRule("bytes", CONTRACTIONS, integers.write_bytes, integers.find_bytes),
    FindingRule("winograd", Conv, winograd.write_winograd, winograd.find),
    Rule("depthwise", Conv, depthwise.write_depthwise, depthwise.against_depthwise),
    Rule("bf16", CONTRACTIONS, bf16.write_pairs, bf16.against_pairs),
    Rule("tiled", CONTRACTIONS, matmul.write_tiled, matmul.against_tiles),
    Rule("direct", CONTRACTIONS, matmul.write_direct),
    Rule("streamed", Attention, streamed_attention.write_streamed, streamed_attention.against_streaming),
    Rule("attention", Attention, attention.write_attention),
    Rule("scan", Scan, ordered.write_scan),
    Rule("scatter", Scatter, ordered.write_scatter),
    Rule("partition", Argsort, ordered.write_partition, ordered.against_partition),
    Rule("argsort", Argsort, ordered.write_argsort),
    Rule("top-k", TopK, ordered.write_top_k),
    Rule("suppress", Suppress, ordered.write_suppress),
    Rule("loops", object, nests.write_kernel),
)
