"""What `--record` measures for each section of the docs page."""

from benchmarks.case import ALL_ENGINES
from benchmarks.catalogue import GROUPS
from benchmarks.engines import BF16_ENGINES, Settings
from benchmarks.plan import Plan

_ONNX_MODELS = [*GROUPS["models"], *GROUPS["unseen"]]
_ALL_MODELS = [*GROUPS["resnet50"], *_ONNX_MODELS]

SECTIONS = {
    "models": Plan(_ALL_MODELS, engines=ALL_ENGINES, peak=True),
    "operations": Plan([*GROUPS["ops"], *GROUPS["matmul_bp"]], engines=(*ALL_ENGINES, "exact"), peak=True),
    "one_thread": Plan(_ONNX_MODELS, Settings(threads=1)),
    "batch8": Plan(GROUPS["batch8"]),
    "pixels": Plan(GROUPS["pixels"]),
    "bf16": Plan(_ONNX_MODELS, Settings(precision="bf16"), BF16_ENGINES),
    "footprint": Plan(_ALL_MODELS, task="footprint"),
    "call": Plan(GROUPS["call"]),
}
