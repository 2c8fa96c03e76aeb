"""What each runtime costs: `python benchmarks/runtimes.py [TURNS]`.

Processor time is that of all the sandbox's processes, so it means something on a busy machine too.
"""

import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from safemcp import Commands, Policy, Sandbox
from safemcp.core.sandbox.runtimes.microvm.parts import why_no_kvm

WORK = {"`true`": "true", "Write and read 50 files": "for i in {1..50}; do echo $i > f$i; read line < f$i; done"}


def of_each(measure):
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def processor_seconds():
    """The times of a process that has ended are with the one that reaped it."""
    return sum(os.times()[2:4]) + of_each(lambda process: sum(process.cpu_times()[:4]))


def mebibytes():
    """Resident memory, which counts shared pages in each process. A user may not read a finer measure of ours."""
    return of_each(lambda process: process.memory_info().rss) >> 20


def cost(act, turns):
    """The median time that it takes, and its mean processor time."""
    times, before = [], processor_seconds()
    for _ in range(turns):
        began = time.perf_counter()
        act()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times):.3f} / {(processor_seconds() - before) / turns:.3f}"


def column(runtime, turns):
    with tempfile.TemporaryDirectory() as work:
        policy = Policy(write=[work], commands=Commands(runtime=runtime))
        started = []
        cells = [cost(lambda: started.append(Sandbox(policy)), 1)]
        with started[0] as sandbox:

            def run(script):
                result = sandbox.run(["bash", "-c", script])
                assert result.exit_code == 0, result

            for script in WORK.values():
                run(script)
                cells.append(cost(lambda script=script: run(script), turns))
            idle = mebibytes()
            job = sandbox.start(["bash", "-c", "echo; read"])
            while job.running and not job.read().stdout:
                time.sleep(0.05)
            return [*cells, f"{idle} / {mebibytes()}"]


def main():
    turns = int(sys.argv[1]) if sys.argv[1:] else 10
    runtimes = ("native", "gvisor", "microvm")
    labels = [f"{work}: seconds / processor seconds" for work in ("Start", *WORK)] + ["MiB: idle / with one command"]
    table = Table("", *runtimes, box=box.MARKDOWN)
    for row in zip(labels, *(column(runtime, turns) for runtime in runtimes), strict=True):
        table.add_row(*row)
    kvm = "emulated" if why_no_kvm() else "KVM"
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, {kvm}, {turns} turns")
    Console(width=170).print(table)


if __name__ == "__main__":
    main()
