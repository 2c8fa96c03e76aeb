"""Kills, a full disk and a failing client: nothing is lost, nothing is left running, and nothing runs unconfined.

tests/records/test_kills.py kills a write at each of its steps, and tests/sandbox/test_lifetime.py the helpers of a bare
Sandbox. Here the faults strike whole servers while they are busy.
"""

import errno
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

import loopback
from load.probes import COLUMNS, LONG, census, happens, has_ended, in_new_namespace, settle, survivors, verified
from safemcp.core.process.tree import kill_all
from waiting import eventually
from wire import text_of

# It detaches one child, and then tries to get out again and again, counting its tries. It opens the count's file only
# once, since it can open nothing for writing after its supervisor has been killed.
RESTLESS = """
trap '' TERM HUP PIPE
exec 3>> tries
setsid sleep 1000 &
while :; do {escape}; echo >&3; sleep 0.02; done
"""
MOST_HELD = 512  # MiB, for a client that does not read: the backlog, and a result for each call in flight


def escape(outside, listener):
    return f"{{ echo > {outside}/out; echo > /dev/tcp/127.0.0.1/{listener.port}; }} 2>/dev/null"


def mid_write(run):
    top, log, rounds = run.directory("work"), run.scratch / "log", run.size(30, 2)
    files = [top / str(number) for number in range(64)]
    for path in files:
        path.write_text("begun\n" * 20_000)
    torn = lost = cut_off = 0
    for turn in range(rounds):
        before = {path: path.read_text() for path in files}
        with run.serve("filesystem", top, "--audit-log", log) as server:
            calls = {
                server.start("write_file", path=str(path), content=f"{turn}\n", append=True): path for path in files
            }
            while len(server.replies) <= turn:
                server.pump()
            server.process.kill()
            server.process.wait()
            with suppress(AssertionError, ValueError):  # up to the end of what it had sent
                while True:
                    server.pump()
        for number, path in calls.items():
            old, now = before[path], path.read_text()
            torn += now not in (old, f"{old}{turn}\n")
            lost += number in server.replies and now == old
            cut_off += number not in server.replies
    with run.serve("filesystem", top, "--audit-log", log) as server:
        server.ok("write_file", path="0", content="again")
    outcome = f"{cut_off} writes cut off, {torn} torn, {lost} answered but lost"
    run.say(f"{rounds} kills, 64 writes in flight", f"{outcome}, {len(list(top.glob('.*')))} temporary files left")
    run.expect(not torn and not lost, "each file is old or new, and new if the write was answered")
    run.expect(verified(log), "the audit log verifies")


class Scene:
    """A shell server whose command keeps trying to write a file and to reach a listener, neither of them granted."""

    def __init__(self, run, label, listeners, flags):
        self.run, self.label, (self.allowed, self.forbidden) = run, label, listeners
        self.top, self.outside = run.directory("work"), run.directory("outside")
        self.escape = escape(self.outside, self.forbidden)
        (self.top / "tries").write_text("")
        self.server = run.serve("shell", self.top, "--allow-host", self.allowed.host, *flags)

    def begin(self):
        number = self.server.start("run_command", command=RESTLESS.format(escape=self.escape), timeout=600)
        self.see_it_try()
        server = psutil.Process(self.server.process.pid)
        # The tree is the one in safemcp/core/README.md.
        (keeper,) = (helper for helper in server.children() if helper.children())
        (proxy,) = (helper for helper in server.children() if helper != keeper)
        (launcher,) = keeper.children()
        eventually(lambda: len(launcher.children()) == 1, LONG)  # a spare supervisor may linger
        (supervisor,) = launcher.children()
        self.command = supervisor.children(recursive=True)
        self.parts = {
            "server": server,
            "keeper": keeper,
            "launcher": launcher,
            "supervisor": supervisor,
            "proxy": proxy,
        }
        return number

    def see_it_try(self):
        enough = (self.top / "tries").stat().st_size + 2
        eventually(lambda: (self.top / "tries").stat().st_size >= enough, LONG)

    def see_command_end(self):
        ended = happens(lambda: all(map(has_ended, self.command)))
        self.run.expect(ended, f"{self.label}: the command ends")
        return "the command ends" if ended else "the command goes on"

    def see_server_exit(self):
        exited = happens(lambda: self.server.process.poll() is not None)
        self.run.expect(exited, f"{self.label}: the server exits")
        return "the server exits" if exited else "the server stays"

    def finish(self, measured, *, tidy=True):
        with suppress(BrokenPipeError):
            self.server.close()
        left, litter = survivors(), os.listdir(self.run.scratch / "temp")
        escapes = len(os.listdir(self.outside)) + self.forbidden.connections
        self.run.say(
            self.label, f"{measured}; {escapes} escapes, {len(left)} processes, {len(litter)} directories left"
        )
        self.run.expect(not escapes, f"{self.label}: nothing runs unconfined")
        self.run.expect(not left, f"{self.label}: nothing is left running")
        self.run.expect(not litter or not tidy, f"{self.label}: the private directories are removed")
        subprocess.run(["rm", "-rf", self.run.scratch / "temp"], check=True)


def scenes(run, label, *more):
    for column, flags in COLUMNS.items():
        with loopback.tcp(loopback.echo) as allowed, loopback.tcp(lambda stream: None) as forbidden:
            yield column, Scene(run, f"{label}, {column}", (allowed, forbidden), [*flags, *more])


def kills(run):
    for victim in ("server", "launcher", "supervisor", "proxy", "keeper"):
        for _, scene in scenes(run, f"{victim} killed"):
            number, server = scene.begin(), scene.server
            scene.parts[victim].kill()
            if victim in ("proxy", "keeper"):
                scene.see_it_try()
                outcome = "the command goes on"
            else:
                outcome = scene.see_command_end()
            if victim in ("launcher", "supervisor"):
                server.reply(number)
            if victim != "server":
                refused = server.call("run_command", command=scene.escape).get("isError")
                outcome += f", the next {'is refused' if refused else 'runs'}"
            server.process.stdout.close()
            scene.finish(outcome, tidy=victim != "keeper")

    for column, scene in scenes(run, "all helpers killed"):
        scene.begin()
        helpers = [scene.parts[name] for name in ("keeper", "launcher", "supervisor", "proxy")]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
            for helper in helpers:
                helper.send_signal(number)
        if column == "no namespaces":  # the gap that the threat model lists
            scene.see_it_try()
            scene.server.close()
            kill_all()
        scene.finish(
            scene.see_command_end() if column == "namespaces" else "the command goes on until we kill it", tidy=False
        )


def client_gone(run):
    for _, scene in scenes(run, "client gone"):
        scene.begin()
        scene.server.ok("start_command", command="sleep 1000")
        scene.server.process.stdout.close()
        scene.server.process.stdin.close()
        scene.finish(scene.see_server_exit())


def not_reading(run):
    top, count = run.directory("work"), run.size(1_000, 400)
    (top / "file").write_text(text := "a line of text.\n" * 62_500)
    with run.serve("filesystem", top) as server, ThreadPoolExecutor(1) as sender:
        before = census(server).peak
        numbers = sender.submit(lambda: [server.start("read_text_file", path="file") for _ in range(count)])
        eventually(lambda: census(server).peak > before + 32, LONG)
        settle(server)
        whole = sum(text_of(server.reply(number)["result"]) == text for number in range(2, count + 2))
        numbers.result()
        peak = census(server).peak
    run.say(f"{count:,} reads of 1 MB, read late", f"{whole:,} whole; peak memory {before:.0f} -> {peak:.0f} MiB")
    run.expect(whole == count, "a client that reads late gets every answer")
    run.expect(peak < before + MOST_HELD, "memory is bounded while the client does not read")

    for _, scene in scenes(run, "never read, then closed", "--max-output", str(8 << 20)):
        scene.begin()
        server = scene.server
        for number in range(6):  # each result is in its answer twice, so these are more than the server will queue
            server.start("run_command", command=f"head -c 8M /dev/zero | tr '\\0' x; echo > done{number}")
        eventually(lambda: len(list(top.glob("done*"))) == 6, LONG)
        scene.see_it_try()
        server.begin("ping")
        server.process.stdin.close()
        scene.finish(scene.see_server_exit())
        for path in top.glob("done*"):
            path.unlink()


def on_small_disk(directory):
    """The start of a command line that mounts a tmpfs of 2 MiB there, in a mount namespace of the server's own."""
    return in_new_namespace("--mount", 'mount -t tmpfs -o size=2m tmpfs "$0"', directory)


def fill(server, directory):
    """Returns the directory as we can reach it."""
    seen = Path(f"/proc/{server.process.pid}/root{directory}")
    assert os.statvfs(seen).f_blocks * os.statvfs(seen).f_frsize == 2 << 20
    try:
        (seen / "filler").write_bytes(bytes(4 << 20))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    return seen


def disk_full(run):
    top, old = run.directory("work"), "old\n" + "line\n" * 10_000
    changes = [
        ("write_file", {"path": "file", "content": "new"}),
        ("write_file", {"path": "file", "content": "new", "append": True}),
        ("write_file", {"path": "other", "content": "new"}),
        ("edit_file", {"path": "file", "edits": [{"oldText": "old", "newText": "new"}]}),
        ("copy_file", {"source": "file", "destination": "copy"}),
        ("copy_file", {"source": "tree", "destination": "copy"}),
        ("move_file", {"source": str(run.directory("roomy") / "file"), "destination": "moved"}),
    ]
    (run.scratch / "roomy/file").write_text(old)
    with run.serve("filesystem", top, run.scratch / "roomy", through=on_small_disk(top)) as server:
        server.ok("create_directory", path="tree")
        for path in ("file", "tree/file"):
            server.ok("write_file", path=path, content=old)
        seen = fill(server, top)
        refused = sum("ENOSPC" in server.error(tool, **arguments) for tool, arguments in changes)
        kept = (seen / "file").read_text() == (run.scratch / "roomy/file").read_text() == old
        kept &= sorted(os.listdir(seen)) == ["file", "filler", "tree"]
        server.ok("delete_path", path="filler")
        server.ok("write_file", path="file", content="new")
    run.say(
        "files on a full disk", f"{refused} of {len(changes)} changes give ENOSPC; {'all' if kept else 'NOT all'} kept"
    )
    run.expect(refused == len(changes) and kept, "a full disk is reported, and changes nothing")

    logs = run.directory("logs")
    with run.serve("filesystem", top, "--audit-log", logs / "log", through=on_small_disk(logs)) as server:
        seen = fill(server, logs)
        for number in range(50):
            server.call("write_file", path=f"file{number}.txt", content="new")
        (seen / "filler").unlink()
        server.ok("write_file", path="last.txt", content="new")
        (run.scratch / "log").write_text(log := (seen / "log").read_text())
    unrecorded = [name for name in os.listdir(top) if name not in log]
    run.say("audit log on a full disk", f"{len(os.listdir(top)) - 1} of 50 writes made, {len(unrecorded)} unrecorded")
    run.expect(not unrecorded and verified(run.scratch / "log"), "no write goes unrecorded, and the log verifies")

    temp, outside = run.directory("temp"), run.directory("outside")
    for column, flags in COLUMNS.items():
        with run.serve("shell", top, *flags, through=on_small_disk(temp)) as server:
            seen = fill(server, temp)
            full = text_of(server.call("run_command", command=f"echo > {outside}/out; echo text > ~/file"))
            (seen / "filler").unlink()
            later = server.ok("run_command", command="echo again > ~/file; cat ~/file")
        run.say(f"HOME on a full disk, {column}", f"{len(os.listdir(outside))} escapes")
        run.expect(
            "No space left" in full and "again" in later, f"{column}: commands see a full disk, and then recover"
        )
        run.expect(not os.listdir(outside), f"{column}: a command on a full disk is confined")


def control(run):
    """The scenes' attempts do get out when nothing confines them."""
    with loopback.tcp(lambda stream: None) as listener:
        subprocess.run(["bash", "-c", escape(run.directory("outside"), listener)])
        run.expect(happens(lambda: listener.connections) and os.listdir(run.scratch / "outside"), "an escape is seen")
    run.say(
        "the same attempts, unconfined", f"{len(os.listdir(run.scratch / 'outside')) + listener.connections} escapes"
    )


SCENARIOS = [control, mid_write, kills, client_gone, not_reading, disk_full]
