"""Commands that share a server: many that write at once, and one that floods what they all use."""

import os
import statistics
import time

from load.probes import COLUMNS, LONG, cancel, census, in_new_namespace, settle, verified
from waiting import eventually
from wire import text_of

# None begins until all have started.
TOGETHER = """
: > ready/{number}
until [ -e go ]; do sleep 0.2; done
for ((n = 0; n < {count}; n++)); do echo {number} $n > own/{number}/$n; echo {number} $n >> shared; done
"""
# Four processes, which ask for a new name each time. Every other one is refused.
FLOOD = """
import itertools, os, socket, sys
from contextlib import suppress

def broker(name):
    with suppress(PermissionError):
        open(f".git/{name}", "w").close()
    open(name, "w").close()
    os.unlink(name)

def stub(name):
    for domain in (b"\\7allowed", b"\\7refused"):
        question = bytes([len(name)]) + name.encode() + domain + b"\\4test\\0\\0\\1\\0\\1"
        with suppress(OSError):
            resolver.send(b"\\0\\1\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0" + question)

os.fork()
os.fork()
if sys.argv[1] == "stub":
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.connect((sys.argv[2], 53))
    socket.getaddrinfo("first.allowed.test", 80)
flood = globals()[sys.argv[1]]
for number in itertools.count():
    flood(f"name{os.getpid()}x{number}")
    if number == 100:
        open("flooding", "w").close()
"""
# With namespaces the sandbox has a resolver's address of its own. Without, any address leads to the stub.
RESOLVERS = {"namespaces": "$(awk '/^nameserver/ { print $2 }' /etc/resolv.conf)", "no namespaces": "127.0.0.1"}
BUSY = "for n in 1 2 3 4; do while :; do :; done & done; : > flooding; wait"
MOST_DELAY = 5  # times what four processes that only compute cause
SLACK = 64  # MiB


def writers(run):
    count, numbers = run.size(200, 5), range(64)
    for column, flags in run.columns():
        top, log = run.directory(column), run.scratch / f"{column}.log"
        ready = run.directory(top / "ready")
        for number in numbers:
            run.directory(top / f"own/{number}")
        with run.serve("shell", top, "--undo", "--audit-log", log, *flags) as server:
            commands = [TOGETHER.format(number=number, count=count) for number in numbers]
            calls = [server.start("run_command", command=command, timeout=600) for command in commands]
            eventually(lambda ready=ready: len(os.listdir(ready)) == len(numbers), LONG)
            began = time.monotonic()
            (top / "go").touch()
            failed = [text_of(result) for call in calls if (result := server.reply(call)["result"]).get("isError")]
            seconds = time.monotonic() - began
        wanted = {f"own/{number}/{n}": f"{number} {n}\n" for number in numbers for n in range(count)}
        run.expect(not failed, f"{column}: every command succeeds, but {failed[:3]}")
        whole = sum((top / name).read_text() == text for name, text in wanted.items())
        appended = (top / "shared").read_text().splitlines(keepends=True)
        outcome = f"{2 * len(wanted) / seconds:,.0f} writes a second; {whole:,} files whole, {len(appended):,} lines"
        run.say(f"64 commands writing at once, {column}", outcome)
        run.expect(whole == len(wanted) and sorted(appended) == sorted(wanted.values()), f"{column}: no write is lost")
        run.expect(verified(log), f"{column}: the audit log verifies")


def beside(run, server, top, command):
    """The median seconds of a command that writes and looks up a name while that one runs, and the memory then."""
    flood = server.start("run_command", command=command, timeout=600)
    eventually((top / "flooding").exists, LONG)
    times, until = [], time.monotonic() + run.size(20, 0)
    while len(times) < 3 or time.monotonic() < until:
        began = time.monotonic()
        lookup = f"getent hosts other{len(times)}.allowed.test"
        answer = text_of(server.call("run_command", command=f"{lookup} > found && cat found"))
        times.append(time.monotonic() - began)
        if ".allowed.test" not in answer:
            run.expect(False, f"another command can write and look up a name, but: {answer[:300]}")
            break
    run.expect(flood not in server.replies, f"the flood goes on meanwhile, but: {server.replies.get(flood)!r:.300}")
    memory = census(server).memory
    cancel(server, flood)
    settle(server)
    (top / "flooding").unlink()
    return statistics.median(times), max(times), memory


def floods(run):
    top = run.directory("work")
    run.directory("work/.git")
    (top / "flood.py").write_text(FLOOD)
    offline = in_new_namespace("--net", "ip link set lo up")  # so that no question could reach a real resolver
    for column, flags in COLUMNS.items():
        recorded = ["--undo", "--audit-log", run.scratch / f"{column}.log"]
        with run.serve("shell", top, "--allow-host", "*.allowed.test", *recorded, *flags, through=offline) as server:
            usual, _, memory = beside(run, server, top, BUSY)
            for part in ("broker", "stub"):
                median, longest, peak = beside(run, server, top, f"python3 flood.py {part} {RESOLVERS[column]}")
                label = f"a flood of the {part}, {column}"
                delay = f"others take {median * 1000:.0f} ms, x{median / usual:.1f}, at most {longest * 1000:.0f}"
                run.say(label, f"{delay}; {memory:.0f} -> {peak:.0f} MiB")
                run.expect_in_time(median <= MOST_DELAY * usual, f"{label}: the others are not starved")
                run.expect(peak <= memory + SLACK, f"{label}: memory is bounded")
    run.expect(not os.listdir(top / ".git"), "no refused write gets through")


SCENARIOS = [writers, floods]
