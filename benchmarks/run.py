"""Time safemcp against what it replaces: `python benchmarks/run.py [--quick] [--chart FILE] [SUITE ...]`.

Both sides of a row go through the same client, turn and turn about, so that noise falls on both alike. Their answers
are compared on every turn.
"""

import argparse
import gc
import math
import os
import platform
import statistics
import sys
import tempfile
import time
from html import escape
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from suites import SUITES
from suites.rows import Memory, make_tree

import peers
from load.probes import family


def measure(row, turns):
    """Each side's times in seconds, sorted. A first tenth more, which warms caches and compilers, is not counted."""
    sides = [(row.ours, []), (row.theirs, [])]
    warm_up = max(1, turns // 10)
    for turn in range(warm_up + turns):
        answers = []
        for act, times in sides if turn % 2 else reversed(sides):
            began = time.perf_counter()
            result = act()
            times.append(time.perf_counter() - began)
            answers.append(row.answer(result))
        if answers[0] != answers[1]:
            raise SystemExit(f"{row.work}: the answers differ:\n{answers[0]!r:.300}\n{answers[1]!r:.300}")
    return [sorted(times[warm_up:]) for _, times in sides]


def milliseconds(pair):
    return " / ".join(f"{seconds * 1000:.{3 if seconds < 0.1 else 4}g}" for seconds in pair)


def mebibytes(pids):
    if os.geteuid():
        raise peers.Unavailable("only root can read the proportional size of a process that is closed to debuggers")
    time.sleep(0.5)  # for what is set up ahead of the next call
    return sum(process.memory_full_info().pss for pid in pids for process in family(pid)) / 2**20


def add_row(table, row, *, quick):
    """Measure it, and give the ratio."""
    if isinstance(row, Memory):
        ours, theirs = mebibytes(row.ours), mebibytes(row.theirs)
        figures = ["-", f"{ours:.0f} / {theirs:.0f} MiB", "-"]
    else:
        turns = max(2, row.turns // 10) if quick else row.turns
        times = measure(row, turns)
        ours, theirs = map(statistics.median, times)
        slowest = [side[math.ceil(0.99 * len(side)) - 1] for side in times]
        figures = [str(turns), milliseconds([ours, theirs]), milliseconds(slowest)]
    ratio = ours / theirs
    verdict = "-" if row.target is None else f"{row.target} {'met' if ratio <= row.target else 'MISSED'}"
    table.add_row(row.work, row.against, *figures, f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:.2f}", verdict)
    return ratio


def chart(bars):
    """An SVG of our time as a share of the peer's, for each label."""
    left, width, step = 440, 260, 22
    scale, height = width / max(1, *bars.values()), step * len(bars) + 50
    parts = [f'<rect width="760" height="{height}" fill="white"/>']
    parts.append('<text x="12" y="22" font-weight="bold">Ours ÷ theirs. Shorter is better.</text>')
    parts.append(f'<path d="M{left + scale:.0f} 32V{height - 8}" stroke="#888" stroke-dasharray="3"/>')
    parts.append(f'<text x="{left + scale:.0f}" y="26" text-anchor="middle" fill="#555">equal</text>')
    for at, (label, ratio) in enumerate(bars.items()):
        y, colour = 40 + at * step, "#2b7a4b" if ratio <= 1 else "#b3541e"
        parts.append(f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(label)}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{ratio * scale:.0f}" height="17" fill="{colour}"/>')
        parts.append(f'<text x="750" y="{y + 13}" text-anchor="end">{ratio:.2f}</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" '
    return "\n".join([head + 'font-size="13">', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description="Time safemcp against what it replaces.")
    names = {suite.__name__: suite for suite in SUITES}
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"run only these, of {', '.join(names)}")
    parser.add_argument("--rows", default="", metavar="TEXT", help="run only the rows whose name holds this")
    parser.add_argument("--quick", action="store_true", help="a small tree and few turns, to see that it all runs")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the rows that have a target, as SVG")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"there is no suite {min(unknown)}; choose from {', '.join(names)}")
    columns = ["Work", "Against", "Turns", "Median ms", "p99 ms", "Ratio", "Target"]
    table, bars, complete = Table(*columns, box=box.MARKDOWN), {}, True
    gc.disable()  # the client's pauses belong to neither side
    with tempfile.TemporaryDirectory(prefix="safemcp-benchmark-") as name:
        top, count = Path(name).resolve(), 2_000 if options.quick else 20_000
        os.environ["XDG_STATE_HOME"] = str(top / "state")  # undo journals and kept homes
        make_tree(top / "tree", count)
        os.sync()  # or writing the tree back would fall on the first rows
        for suite in map(names.get, options.suites or names):
            (scratch := top / suite.__name__).mkdir()
            try:
                for row in suite(scratch, top / "tree", count):
                    if options.rows in row.work:
                        print(f"{row.work}, against {row.against}: ", end="", file=sys.stderr, flush=True)
                        ratio = add_row(table, row, quick=options.quick)
                        print(f"{ratio:.2f}", file=sys.stderr)
                        if row.target:
                            bars[f"{row.work} vs {row.against}"] = ratio
            except peers.Unavailable as error:
                print(f"Rows left out: {error}", file=sys.stderr)
                complete = False
    print(f"Ours / theirs. {os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
    Console(width=170).print(table)
    if options.chart:
        options.chart.write_text(chart(bars), encoding="utf-8")
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
