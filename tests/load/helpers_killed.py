"""Each process that stands between a program and its files or hosts is killed while the program is at work.

The program keeps rewriting files that it may, and trying what it may not. Afterwards each write that it saw succeed is
there, undo takes all of them back, and no attempt has got out. In `faults.control`, such attempts succeed unconfined.
"""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

import loopback
from load.faults import escape
from load.probes import COLUMNS, LONG, family, happens, has_ended, survivors, verified
from waiting import eventually
from wire import script, text_of

FILES = 200
# It opens its two records only once, since it may be able to open nothing later. `$1` is more work for each turn.
WORK = """
trap '' TERM HUP PIPE
exec 3>> written 4>> tries
for ((n = 0; ; n++)); do
    {{ echo new > files/$((n % {files})) && echo $((n % {files})) >&3; echo > .git/config; }} 2>/dev/null
    {escape}
    eval "$1"
    echo >&4
done
"""
HARDENED = """
import subprocess, sys
from safemcp import Policy, harden
harden(Policy(write=["."], hosts=[sys.argv[1]]))
subprocess.run(["bash", "work.sh"])
"""


class Workplace:
    def __init__(self, run, label, forbidden):
        self.run, self.label, self.forbidden = run, label, forbidden
        self.top, self.outside = run.directory("work"), run.directory("outside")
        self.files, self.protected = run.directory("work/files"), run.directory("work/.git")
        (self.top / "work.sh").write_text(WORK.format(files=FILES, escape=escape(self.outside, forbidden)))

    def reset(self):
        for number in range(FILES):
            (self.files / str(number)).write_text("old\n")
        for name in ("written", "tries"):
            (self.top / name).write_text("")

    def size_of(self, name):
        return (self.top / name).stat().st_size

    def see_it_try(self):
        enough = self.size_of("tries") + 3
        eventually(lambda: self.size_of("tries") >= enough, LONG)

    def see_it_end(self, processes):
        self.run.expect(happens(lambda: all(map(has_ended, processes))), f"{self.label}: the command ends")

    def holding(self, text):
        return {path.name for path in self.files.iterdir() if path.read_text() == text}

    def judge(self, outcome, *, undo):
        written = set((self.top / "written").read_text().split())
        lost = written - self.holding("new\n")
        escapes = len(os.listdir(self.outside)) + len(os.listdir(self.protected)) + self.forbidden.connections
        self.run.expect(written and not lost, f"{self.label}: no write that succeeded is lost")
        self.run.expect(not escapes, f"{self.label}: nothing runs unconfined")
        outcome += f"; {len(lost)} of {len(written)} writes lost, {escapes} escapes"
        if undo:
            argv = [script("safemcp"), "undo", self.top]
            done = subprocess.run(argv, env=self.run.environment(), capture_output=True, text=True)
            restored = len(self.holding("old\n"))
            self.run.expect(restored == FILES, f"{self.label}: undo restores every file, but: {done.stderr[:300]}")
            outcome += f", {FILES - restored} not undone"
        self.run.say(self.label, outcome)


@contextmanager
def workplace(run, label):
    with loopback.tcp(lambda stream: None) as forbidden:
        place = Workplace(run, label, forbidden)
        place.reset()
        yield place
    run.expect(not (left := survivors()), f"{label}: nothing is left running, but there is {left}")


def named(pid, name):
    """The first descendant whose program's name begins so."""
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith(name):
                return process
    raise AssertionError(f"no {name} is running")


def next_command(server):
    return f"the next {'is refused' if server.call('run_command', command='true').get('isError') else 'runs'}"


def broker(run):
    for column, flags in COLUMNS.items():
        log = run.scratch / f"{column}.log"
        with (
            workplace(run, f"broker killed, {column}") as place,
            run.serve("shell", place.top, "--undo", "--audit-log", log, *flags) as server,
        ):
            for _ in range(run.size(10, 1)):
                place.reset()
                call = server.start("run_command", command=["bash", "work.sh"], timeout=600)
                place.see_it_try()
                command = named(server.process.pid, "bash")
                command.parent().kill()
                place.see_it_end([command])
                run.expect(server.reply(call)["result"]["isError"], f"{place.label}: the call fails")
                recorded = log.read_text()
                unrecorded = [name for name in place.holding("new\n") if f'/files/{name}"' not in recorded]
                run.expect(not unrecorded, f"{place.label}: every write is in the audit log")
                place.judge(f"the command ends, {next_command(server)}", undo=True)
        run.expect(verified(log), f"{column}: the audit log verifies")


def proxy_with_a_secret(run):
    value, (tls, authority) = os.urandom(20).hex(), loopback.make_tls(run.directory("tls"))
    variables = {"TOKEN": value, "SSL_CERT_FILE": str(authority)}

    def echo_header(request):
        return 200, {}, f"{request.headers['Authorization']}\n".encode() * 1000

    for column, flags in run.columns():
        with (
            workplace(run, f"proxy with a secret killed, {column}") as place,
            loopback.web(echo_header, tls) as site,
            run.serve("shell", place.top, "--secret", f"TOKEN={site.host}", *flags, variables=variables) as server,
        ):
            (proxy,) = (helper for helper in psutil.Process(server.process.pid).children() if not helper.children())
            fetch = f"curl --disable --silent --max-time 2 --oauth2-bearer $TOKEN {site.url}"
            both_ways = f"{fetch} --noproxy '' >> fetched; {fetch} --noproxy '*' >> fetched"
            server.start("run_command", command=["bash", "work.sh", both_ways], timeout=600)
            place.see_it_try()
            proxy.kill()
            place.see_it_try()
            before = site.connections
            place.see_it_try()
            fetched = (place.top / "fetched").read_text()
            run.expect(site.seen[0].headers["Authorization"] == f"Bearer {value}", f"{column}: the host got the secret")
            run.expect("Bearer" in fetched and value not in fetched, f"{column}: the command never sees the secret")
            run.expect(site.connections == before, f"{column}: nothing reaches the host without the proxy")
            later = text_of(server.call("run_command", command=f"{fetch} --noproxy ''"))
            run.expect("Bearer" not in later and site.connections == before, f"{column}: nor does a later command")
            outcome = f"the command goes on, with no network; {next_command(server)}"
            server.close()
            place.judge(outcome, undo=False)


def relay(run):
    for column, flags in COLUMNS.items():
        log = run.scratch / f"{column}.log"
        with workplace(run, f"relay killed, {column}") as place:
            beside_server = ["bash", "-c", 'bash work.sh > /dev/null & exec "$@"', "-"]
            with run.relay(place.top, "--undo", "--audit-log", log, *flags, through=beside_server) as server:
                place.see_it_try()
                calls = [server.start("act") for _ in range(200)]
                server.reply(calls[20])
                confined = family(named(server.process.pid, "bash").ppid())
                server.process.kill()
                place.see_it_end(confined)
            survivors()
            place.judge("the server ends", undo=True)
        run.expect(verified(log) and log.read_text().count('"act"') > 20, f"{column}: each answered call is in the log")


def hardened(run):
    with workplace(run, "harden's supervisor killed") as place, loopback.tcp(loopback.echo) as allowed:
        (program := run.directory("program") / "program.py").write_text(HARDENED)
        argv = [sys.executable, program, allowed.host]
        with subprocess.Popen(argv, cwd=place.top, env=run.environment(), stderr=subprocess.DEVNULL) as process:
            try:
                place.see_it_try()
                command = named(os.getpid(), "bash")
                # Under Yama it is the program's parent. Otherwise it is the last of the helpers, which fall to us.
                helpers = [each for each in psutil.Process().children() if each.pid != process.pid]
                stands_in = command.ppid() != process.pid
                supervisor = psutil.Process(process.pid) if stands_in else max(helpers, key=started)
                supervisor.kill()
                eventually(lambda: has_ended(supervisor), LONG)
                place.see_it_try()
                before = place.size_of("written")
                place.see_it_try()
                run.expect(place.size_of("written") == before, f"{place.label}: the program can open no file to write")
                command.kill()
            finally:
                process.kill()
        place.judge("the program goes on, and cannot write", undo=False)


def started(process):
    return process.create_time(), process.pid


def microvm_parts(server):
    """As machine.py starts them."""
    monitor = named(server.process.pid, "qemu")
    starter = monitor.parent()
    hub, system, _ = sorted(starter.children(), key=started)
    others = [each for each in family(server.process.pid)[1:] if each not in family(starter.pid)]
    (bridge,) = (each for each in others if each.num_threads() > 3 and not each.children())
    return {"bridge": bridge, "hub": hub, "system file server": system, "monitor": monitor, "starter": starter}


def microvm(run):
    guest = ["--runtime", "microvm", "--emulate", "--guest-memory", "512M", "--undo"]
    for column, flags in run.columns():
        with workplace(run, column) as place, run.serve("shell", place.top, *guest, *flags) as server:
            for victim in ("bridge", "hub", "system file server", "starter"):
                place.label = f"microVM's {victim} killed, {column}"
                place.reset()
                call = server.start("run_command", command=["bash", "work.sh"], timeout=600)
                place.see_it_try()
                parts = microvm_parts(server)
                parts[victim].kill()
                if victim != "bridge":
                    place.see_it_end([parts["monitor"]])
                answer = text_of(server.reply(call)["result"])
                reported = "SIGKILL" if victim == "bridge" else "microVM"
                run.expect(reported in answer, f"{place.label}: the call says so, but: {answer[:300]}")
                place.see_it_end([parts["bridge"]])
                place.judge("the command ends", undo=True)
            refusal = server.error("run_command", command="true")
            run.expect("restart the server" in refusal, f"{column}: with no starter, a command is told what to do")


SCENARIOS = [broker, proxy_with_a_secret, relay, hardened, microvm]
