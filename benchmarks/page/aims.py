"""What Foldwise aims for, beside what the record shows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.case import F32_TOLERANCE
from benchmarks.comparison import Comparison, compare, geometric_mean, growths
from benchmarks.record import Record, Run
from benchmarks.report import ABSENT, Table, figure

Values = Callable[[Run], Iterable[float | None]]


@dataclass(frozen=True)
class Aim:
    """Every one of `values` must be at least `bound`, or at most that if `is_ceiling`."""

    text: str
    section: str
    values: Values
    bound: float
    is_ceiling: bool = False
    style: str = ".2f"

    def row(self, runs: Record) -> list[str]:
        needed = f"{'≤' if self.is_ceiling else '≥'} {figure(self.bound, self.style)}"
        run = runs.get(self.section)
        values = [value for value in self.values(run) if value is not None] if run else []
        if not (run and values):
            return [self.text, needed, ABSENT, "not measured"]
        met = sum(value <= self.bound if self.is_ceiling else value >= self.bound for value in values)
        if met < len(values):
            verdict = f"{met} of {len(values)}" if met else "no"
        else:
            verdict = "unknown: a case failed" if run.failed else "yes"
        return [self.text, needed, figure(max(values) if self.is_ceiling else min(values), self.style), verdict]


def _each(value: Callable[[Comparison], float | None], prefix: str = "") -> Values:
    return lambda run: [value(each) for case, each in compare(run.timings).items() if case.startswith(prefix)]


def _leads(prefix: str = "") -> Values:
    return _each(lambda each: each.lead, prefix)


def _mean_lead(run: Run) -> list[float | None]:
    return [geometric_mean(_leads()(run))]


def _error_over_openvino(each: Comparison) -> float | None:
    return each.own.nmse / theirs if (theirs := each.timings["openvino"].nmse) else None


def _growth_over_arithmetic(quantity: str) -> Values:
    return lambda run: [
        getattr(grown, quantity) / grown.arithmetic
        for grown in growths(run.timings).values()
        if getattr(grown, quantity) and grown.arithmetic
    ]


def _cold_seconds(run: Run) -> list[float]:
    return [each.cold_seconds for each in run.footprints]


AIMS = [
    Aim("ResNet-50 against the faster peer", "models", _leads("resnet50"), 1.2),
    Aim("ResNet-50 against ggml", "models", _each(lambda each: each.ratio("ggml"), "resnet50"), 4.5),
    Aim("VAE decoder", "models", _leads("vae_decoder"), 2.0),
    Aim("whisper-tiny's encoder", "models", _leads("whisper_encoder"), 1.05),
    Aim("Swin-tiny", "models", _leads("swin_tiny"), 1.05),
    Aim("Nougat's encoder", "models", _leads("nougat_encoder"), 1.05),
    Aim("ViT-base", "models", _leads("vit_base"), 1.0),
    Aim("MiniLM", "models", _leads("minilm"), 1.0),
    Aim("MobileNetV2", "models", _leads("mobilenet_v2"), 1.0),
    Aim("Geometric mean of the models", "models", _mean_lead, 1.2),
    Aim("NMSE of each model", "models", _each(lambda each: each.own.nmse), F32_TOLERANCE, True, ".0e"),
    Aim("bf16 against OpenVINO's, geometric mean", "bf16", _mean_lead, 1.0),
    Aim("bf16's NMSE over OpenVINO's", "bf16", _each(_error_over_openvino), 2.0, True),
    Aim("Each model on one thread", "one_thread", _leads(), 1.0),
    Aim("Each model at batch 8", "batch8", _leads(), 1.0),
    Aim("Growth of time over that of arithmetic", "pixels", _growth_over_arithmetic("time"), 1.0, True),
    Aim("Growth of memory over that of arithmetic", "pixels", _growth_over_arithmetic("memory"), 1.0, True),
    Aim("Each operation's share of peak", "operations", _each(lambda each: each.own.share_of_peak), 0.8, style=".0%"),
    Aim("Its exact share", "operations", _each(lambda each: each.timings["exact"].share_of_peak), 0.8, style=".0%"),
    Aim("Each model's cold compile, s", "footprint", _cold_seconds, 30, True, ".1f"),
    Aim("A call to a trivial graph, µs", "call", _each(lambda each: 1e3 * each.own.median_ms), 10, True, ".1f"),
]


def table(runs: Record) -> Table:
    return Table(["Aim", "Needed", "Worst measured", "Met"], [aim.row(runs) for aim in AIMS])
