"""Each model's ratio to the faster peer, as bars. Needs matplotlib."""

from importlib.util import find_spec
from pathlib import Path

from benchmarks.case import BenchmarkError
from benchmarks.comparison import compare, geometric_mean
from benchmarks.page.titles import title
from benchmarks.record import Run

FILE = "performance.svg"

# The background is transparent, so each colour is a middle tone that shows on white and on near black.
_INK, _WIN, _LOSS = "#747c87", "#3987e0", "#d9730d"
_STYLE = {
    "font.size": 11,
    "svg.hashsalt": "foldwise",  # or the same figures would give another file each time
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    **{f"axes.spines.{side}": False for side in ("left", "top", "right")},
}


def draw(run: Run, path: Path) -> None:
    if not find_spec("matplotlib"):
        raise BenchmarkError("the chart needs matplotlib; run `pip install -e '.[tune]'`")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    leads = {title(case): each.lead for case, each in compare(run.timings).items()}
    names = [*sorted(leads, key=lambda name: -leads[name]), "Geometric mean"]
    leads[names[-1]] = geometric_mean(leads.values())
    ratios = [leads[name] for name in names]
    places = [*range(len(names) - 1), len(names) - 0.5]

    with rc_context(_STYLE):
        figure = Figure(figsize=(8, 1 + 0.3 * len(names)), layout="constrained")
        axes = figure.subplots()
        axes.barh(places, ratios, height=0.66, color=[_LOSS if ratio < 1 else _WIN for ratio in ratios])
        axes.axvline(1, color=_INK, linewidth=1.5)
        for place, ratio in zip(places, ratios, strict=True):
            # A loss is labelled beyond the line, which would otherwise cross its figure.
            axes.annotate(f"{ratio:.2f}x", (max(ratio, 1), place), (5, 0), textcoords="offset points", va="center")
        axes.set_yticks(places, names)
        axes.get_yticklabels()[-1].set_fontweight("bold")
        axes.tick_params(axis="y", length=0)
        axes.set(xlim=(0, 1.12 * max(1, *ratios)), ylim=(places[-1] + 0.7, -0.7))
        axes.set_xlabel("Speed over the faster of ONNX Runtime and OpenVINO")
        figure.savefig(path, transparent=True, metadata={"Date": None})
