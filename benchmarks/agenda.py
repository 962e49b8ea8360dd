"""What one run measures, and the loop that measures it case by case."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from benchmarks import footprint, host, timing
from benchmarks.case import ONNX_ENGINES, BenchmarkError, Case
from benchmarks.engines import Settings
from benchmarks.record import Run


@dataclass(frozen=True)
class Agenda:
    cases: Sequence[Case]
    settings: Settings = field(default_factory=Settings)
    engines: Sequence[str] = ONNX_ENGINES
    task: Literal["timing", "footprint", "fetch"] = "timing"
    peak: bool = False

    def carry_out(self, rounds: int, budget: float) -> Run:
        """A case that fails is reported and listed, and the others go on."""
        run = Run(host.cpu(), self.settings, rounds, budget)
        if self.settings.precision == "bf16" and not host.has_bf16():
            raise BenchmarkError(f"bf16 cannot be measured on {run.cpu}, which has no bf16 instructions.")
        for position, case in enumerate(self.cases, 1):
            print(f"[{position}/{len(self.cases)}] {case.name}", file=sys.stderr)
            try:
                case.fetch()
                if self.task == "timing":
                    run.timings.extend(
                        timing.measure(case, self.engines, self.settings, rounds, budget, peak=self.peak)
                    )
                elif self.task == "footprint":
                    run.footprints.append(footprint.measure(case, self.settings))
            except (BenchmarkError, OSError) as error:  # a failed download is an OSError
                print(error, file=sys.stderr)
                run.failed.append(case.name)
        return run
