"""What `--record` measures for each section of the docs page."""

from benchmarks.agenda import Agenda
from benchmarks.case import ALL_ENGINES
from benchmarks.catalogue import GROUPS

_MODELS = [*GROUPS["resnet50"], *GROUPS["models"], *GROUPS["unseen"]]

SECTIONS = {
    "models": Agenda(_MODELS, engines=ALL_ENGINES, peak=True),
    "operations": Agenda([*GROUPS["ops"], *GROUPS["matmul_bp"]], engines=(*ALL_ENGINES, "exact"), peak=True),
    "footprint": Agenda(_MODELS, task="footprint"),
    "call": Agenda(GROUPS["call"]),
}
