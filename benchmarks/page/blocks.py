"""The text that goes between each pair of the page's markers."""

import textwrap
from collections.abc import Iterator

from benchmarks.case import PEERS
from benchmarks.comparison import compare, geometric_mean
from benchmarks.engines import TITLES
from benchmarks.page import chart
from benchmarks.page.tables import TABLES
from benchmarks.page.titles import title
from benchmarks.record import Record, Run
from benchmarks.report import Table, versions

WIDTH = 120


def blocks(runs: Record) -> dict[str, str]:
    texts = {section: _section(section, runs[section]) for section in TABLES if section in runs}
    if "models" in runs and runs["models"].timings:
        texts["summary"] = _summary(runs["models"])
    return {**texts, "losses": _losses(runs)}


def _summary(run: Run) -> str:
    leads = [each.lead for each in compare(run.timings).values()]
    sentence = (
        f"Over {len(leads)} model cases, Foldwise has {geometric_mean(leads):.2f}x the speed of the faster of ONNX "
        f"Runtime and OpenVINO in geometric mean. The least is {min(leads):.2f}x, and the most {max(leads):.2f}x."
    )
    return f"{_wrapped(sentence)}\n\n![Foldwise's speed over the faster peer's, for each model]({chart.FILE})"


def _section(section: str, run: Run) -> str:
    parts = [str(TABLES[section](run))] if run.timings or run.footprints else []
    if run.failed:
        parts.append(_wrapped(f"These failed, and have no figures: {'; '.join(map(title, run.failed))}."))
    return "\n\n".join([*parts, _wrapped(_method(section, run))])


def _method(section: str, run: Run) -> str:
    settings = run.settings
    threads = "1 thread" if settings.threads == 1 else f"{settings.threads} threads"
    sentences = [f"Section `{section}`: {run.cpu}, {threads}, target `{settings.target}`, {settings.precision}."]
    if run.timings:
        sentences.append(f"Rounds: {run.rounds}, with turns of {run.budget:g} s. {versions(run.timings)}.")
    if peaks := [timing.peak_gflops for timing in run.timings if timing.peak_gflops]:
        sentences.append(f"The FMA peak was {min(peaks):.0f} to {max(peaks):.0f} GFLOP/s.")
    return " ".join(sentences)


def _losses(runs: Record) -> str:
    sections = [section for section in TABLES if section in runs]
    rows = [[title(case), f"`{section}`", *rest] for section in sections for case, *rest in _lost(runs[section])]
    scope = f"the sections {', '.join(f'`{section}`' for section in sections)}" if sections else "no section"
    if not rows:
        return _wrapped(f"No loss is recorded. The record has figures for {scope}.")
    return f"{Table(['Case', 'Section', 'Loses to', 'Ratio'], rows)}\n\n{_wrapped(f'These are from {scope}.')}"


def _lost(run: Run) -> Iterator[tuple[str, str, str]]:
    for case, comparison in compare(run.timings).items():
        for peer in ("ggml", *PEERS):
            if (ratio := comparison.ratio(peer)) and ratio < 1:
                yield case, TITLES[peer], f"{ratio:.3f}"
    for each in run.footprints:
        if each.onnxruntime_mib < each.cached_mib:
            yield each.case, "ONNX Runtime, in memory", f"{each.onnxruntime_mib / each.cached_mib:.3f}"


def _wrapped(paragraph: str) -> str:
    return textwrap.fill(paragraph, WIDTH, break_on_hyphens=False)
