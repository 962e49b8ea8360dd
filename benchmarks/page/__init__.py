"""Write a record's figures into the page beside it, between markers. The rest of the page is written by hand."""

import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks import host, record
from benchmarks.case import BenchmarkError
from benchmarks.page import chart
from benchmarks.page.blocks import blocks
from benchmarks.record import Record
from foldwise.compiler.atomic import atomic_write

PAGE = "performance.md"


def render(record_path: Path) -> None:
    runs, path = record.read(record_path), record_path.with_name(PAGE)
    text = filled(path.read_text(encoding="utf-8"), runs)
    if "models" in runs and runs["models"].timings:
        chart.draw(runs["models"], record_path.with_name(chart.FILE))
    path.write_text(text, encoding="utf-8")


def publish(tables: Mapping[str, object], threads: int, page: Path | None, versions: str = "") -> None:
    """Print each under its caption, and write it into the `page` too if there is one."""
    caption = ", ".join(filter(None, [host.cpu(), f"{threads} threads", versions]))
    named = {name: f"{table}\n\n{caption}." for name, table in tables.items()}
    print(*named.values(), sep="\n\n")
    if page:
        render_blocks(page, named)


def render_blocks(page: Path, named: Mapping[str, str]) -> None:
    text = page.read_text(encoding="utf-8")
    for name, block in named.items():
        text = with_block(text, name, block)
    with atomic_write(page) as file:
        file.write(text.encode())


def filled(text: str, runs: Record) -> str:
    """A block of which the record says nothing stays as it is."""
    for name, block in blocks(runs).items():
        text = with_block(text, name, block)
    return text


def with_block(text: str, name: str, block: str) -> str:
    opening, closing = f"<!-- figures: {name} -->", "<!-- end of figures -->"
    found = re.search(f"{opening}((?:(?!<!-- figures).)*?){closing}", text, re.DOTALL)
    if not found:
        raise BenchmarkError(f"{PAGE} has no place for {name}; add the lines {opening} and {closing}")
    return f"{text[: found.start(1)]}\n\n{block}\n\n{text[found.end(1) :]}"
