"""Hold the servers to their promises under load and faults: `python tests/load/run.py [--quick] [WORD ...]`.

A scenario is a function of a `Run`. It prints what it measured, and the script fails if any expectation does. To add
one, write it in one of the MODULES and name it in that module's SCENARIOS.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))

from load import crowds, faults, helpers_killed, races, scale, steady
from load.probes import Run, survivors
from safemcp.core.linux.processes import become_subreaper
from safemcp.core.process.tree import kill_all

MODULES = {
    "faults": faults,
    "killed": helpers_killed,
    "steady": steady,
    "crowds": crowds,
    "scale": scale,
    "races": races,
}
SCENARIOS = {f"{group}/{each.__name__}": each for group, module in MODULES.items() for each in module.SCENARIOS}
PATIENCE = 3600  # seconds for one scenario. It only keeps a hang from lasting for ever.


def give_up(*details):
    raise SystemExit(f"A scenario has not ended after {PATIENCE} seconds.")


def make_directory(parent):
    return Path(tempfile.mkdtemp(prefix="safemcp-load-", dir=parent)).resolve()


def play(name, quick):
    """Returns the expectations that failed."""
    print(f"\n{name}", flush=True)
    scratch = make_directory(None)
    bulk = make_directory(None if quick else "/dev/shm")  # a container's is too small for even the quick sizes
    run = Run(scratch, bulk, quick)
    began = time.monotonic()
    become_subreaper()  # whatever a server leaves behind falls to us, and so is seen
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(PATIENCE)
    try:
        SCENARIOS[name](run)
        run.expect(not (left := survivors()), f"nothing is left running, but there is {left}")
    except Exception as error:
        print(traceback.format_exc())
        run.expect(False, f"the scenario runs to its end, but: {error!r:.300}")
    finally:
        signal.alarm(0)
        kill_all()
        subprocess.run(["rm", "-rf", run.scratch, run.bulk], check=True)  # our trees are too deep for shutil.rmtree
    print(f"  ({time.monotonic() - began:.0f} s, load average {os.getloadavg()[0]:.1f})")
    return [f"{name}: {failure}" for failure in run.failures]


def main():
    parser = argparse.ArgumentParser(description="Run the servers under load and faults.", epilog=" ".join(SCENARIOS))
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the scenarios whose name holds one of these")
    parser.add_argument("--quick", action="store_true", help="small sizes, and no expectation about time")
    options = parser.parse_args()
    names = [name for name in SCENARIOS if any(word in name for word in options.words or [""])]
    if not names:
        parser.error(f"no scenario matches. They are: {', '.join(SCENARIOS)}")
    print(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}, uid {os.geteuid()}")
    failures = [failure for name in names for failure in play(name, options.quick)]
    print()
    for failure in failures:
        print(f"FAILED {failure}")
    if failures:
        sys.exit(1)
    print("Every expectation held.")


if __name__ == "__main__":
    main()
