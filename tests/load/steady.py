"""Many calls, 64 at a time. After a warm-up, the server's process tree must not grow."""

import itertools
import os
import shutil
import subprocess
import time

import loopback
from load.probes import COLUMNS, LONG, cancel, census, happens, settle, verified
from safemcp import Limits
from safemcp.records.undo.journal import MAX_CHANGES, MAX_TOTAL_BYTES
from waiting import eventually
from wire import text_of

IN_FLIGHT = 64
POOL = 2 * Limits().max_in_flight  # threads for tools. They start on demand, so a warm-up may not reach them all.
SLACK = 16  # MiB, for the allocator's pools
RESIDENCE = 1.1  # seconds, after which a resident supervisor takes only one more command
# After each batch of writes it says so, and waits for the file `go`.
BATCHES = """
import os, sys, time
for batch, count in enumerate(map(int, sys.argv[1:])):
    for number in range(count // 4):
        name = f"name{number % 1000}"
        os.mkdir(name)
        open(f"{name}/file", "w").close()
        os.unlink(f"{name}/file")
        os.rmdir(name)
    open(f"done{batch}", "w").close()
    while not os.path.exists(f"go{batch}"):
        time.sleep(0.05)
"""


def drive(run, server, lanes, count):
    """Keep one call of each lane in flight. A lane yields a tool, its arguments and a text that the answer must hold.

    A text of None cancels the call at once.
    """
    waiting, wrong = {}, []

    def advance(lane):
        nonlocal count
        while count > 0:
            count -= 1
            tool, arguments, wanted = next(lane)
            number = server.start(tool, **arguments)
            if wanted is not None:
                waiting[number] = lane, tool, wanted
                return
            cancel(server, number)

    for lane in lanes:
        advance(lane)
    while waiting:
        server.pump()
        while server.replies:
            number, reply = server.replies.popitem()
            if number in waiting:
                lane, tool, wanted = waiting.pop(number)
                answer = text_of(reply["result"]) if "result" in reply else reply["error"]["message"]
                if wanted not in answer:
                    wrong.append(f"{tool}: {answer[:200]}")
                advance(lane)
    run.expect(not wrong, f"every answer is right, but {len(wrong)} are not: {wrong[:3]}")


def come_to_rest(run, server, lanes):
    """Have the supervisor that waits for the next command replaced, by a call that runs alone.

    One that was forked during the load holds /dev/null in place of the descriptors of each command that ran then.
    """
    settle(server)
    time.sleep(RESIDENCE)
    drive(run, server, lanes[:1], 1)
    settle(server)


def changes(warm, end):
    counts = (f"{name} {getattr(warm, name):.0f} -> {getattr(end, name):.0f}" for name in end._fields[:4])
    return f"{', '.join(counts)} MiB"


def hold_steady(run, label, server, lane, count, warm_up, pool=0):
    lanes = [lane(number) for number in range(IN_FLIGHT)]
    cold = census(server)
    drive(run, server, lanes, warm_up)
    come_to_rest(run, server, lanes)
    warm, began = census(server), time.monotonic()
    drive(run, server, lanes, count)
    rate = count / (time.monotonic() - began)
    threads = max(warm.threads, cold.threads + pool)

    def no_more():
        now = census(server)
        return now.processes <= warm.processes and now.descriptors <= warm.descriptors and now.threads <= threads

    come_to_rest(run, server, lanes)
    run.expect(happens(no_more), f"{label}: processes, descriptors and threads do not grow")
    end = census(server)
    run.say(f"{label}, {count:,} calls", f"{rate:,.0f} a second; {changes(warm, end)}")
    stacks = max(0, end.threads - warm.threads) / 4
    run.expect(end.memory <= warm.memory + SLACK + stacks, f"{label}: memory does not grow")


def calls(run):
    top = run.directory("work")
    for number in range(40):
        (run.directory(f"work/tree/{number % 4}") / f"{number}.py").write_text(f"value = {number}\n" * 100)
    (top / "out").symlink_to(run.directory("outside"))

    def lane(number):
        for turn in itertools.count():
            # New names and patterns each time, so that a cache without a bound shows.
            here, word = f"lane{number}-{turn}", f"word{number}x{turn}"
            file, edit = f"{here}/a.txt", {"oldText": word, "newText": f"new {word}"}
            yield "create_directory", {"path": here}, "Successfully"
            yield "write_file", {"path": file, "content": f"{word}\n"}, "Successfully"
            yield "edit_file", {"path": file, "edits": [edit]}, f"+new {word}"
            yield "read_text_file", {"path": file}, f"new {word}"
            yield "copy_file", {"source": file, "destination": f"{here}/b"}, "Successfully"
            yield "move_file", {"source": f"{here}/b", "destination": f"{here}/{word}"}, "Successfully"
            yield "search_content", {"path": here, "pattern": word}, f"a.txt:1:new {word}"
            yield "search_files", {"path": here, "pattern": f"**/{word}"}, word
            yield "list_directory", {"path": here}, "[FILE] a.txt"
            yield "get_file_info", {"path": file, "sha256": True}, "sha256: "
            yield "read_multiple_files", {"paths": [file, "tree/1/1.py"]}, "value = 1"
            yield "delete_path", {"path": here, "recursive": True}, "Successfully"
            yield "search_content", {"path": "tree", "pattern": word}, None
            yield "directory_tree", {"path": "tree"}, "39.py"
            yield "read_text_file", {"path": "tree/2/2.py", "tail": 3}, "value = 2"
            yield "read_text_file", {"path": file}, "ENOENT"
            yield "read_text_file", {"path": f"out/{word}"}, "Access denied"
            yield "write_file", {"path": f".git/{word}", "content": ""}, "Access denied"
            yield "list_directory", {"path": "tree", word: 1}, word
            yield word, {}, "Unknown tool"

    with run.serve("filesystem", top, "--audit-log", run.scratch / "log") as server:
        hold_steady(run, "filesystem", server, lane, run.size(100_000, 2_560), run.size(20_000, 1_280), POOL)


def commands(run):
    top = run.directory("work")

    def lane(number):
        kinds = [
            ({"command": ["echo", "plain"]}, "plain"),
            ({"command": "cat", "stdin": "given"}, "given"),
            ({"command": f"echo kept > {number} && cat {number} && rm {number}"}, "kept"),
            ({"command": "head -c 200000 /dev/zero | tr '\\0' x"}, "bytes cut"),
            ({"command": "setsid sleep 1000 & exit 3"}, "Exit code 3"),
            ({"command": "sleep 1000"}, None),
            ({"command": ["sleep", "1000"], "timeout": 0.05}, "imed out"),
            ({"command": ["no-such-program"]}, "not found"),
            ({"command": f"exec 3<>/dev/tcp/127.0.0.1/{echo.port}; echo back >&3; head -1 <&3"}, "back"),
        ]
        for turn in itertools.count(number):
            yield "run_command", *kinds[turn % len(kinds)]

    for column, flags in COLUMNS.items():
        with loopback.tcp(loopback.echo) as echo, run.serve("shell", top, "--allow-host", echo.host, *flags) as server:
            hold_steady(run, f"shell, {column}", server, lane, run.size(2_000, 128), run.size(500, 128))


def writes(run):
    """With undo and an audit log, in many commands. The journal is full from the start, so each change prunes it."""
    each = run.size(50, 5)

    def lane(number):
        for turn in itertools.count():
            loop = f"for n in {{1..{each}}}; do echo {turn} > {number}-$n || exit; done; echo written"
            yield "run_command", {"command": loop, "timeout": 600}, "written"

    for column, flags in run.columns():
        log = run.scratch / f"{column}.log"
        with run.serve("shell", run.directory(column), "--undo", "--audit-log", log, *flags) as server:
            server.ok("run_command", command="echo > first")
            (journal,) = (run.scratch / "state/safemcp/undo").iterdir()
            (first,) = journal.iterdir()
            for number in range(2, MAX_CHANGES + 1):
                shutil.copytree(first, journal / str(number))
            hold_steady(
                run, f"{each} writes each, {column}", server, lane, run.size(2_000, 64), run.size(256, 64), POOL
            )
        kept = len(os.listdir(journal))
        run.say(f"the journal, {column}", f"{kept:,} changes")
        run.expect(kept == MAX_CHANGES and not first.exists(), f"{column}: the journal keeps only the newest changes")
        run.expect(verified(log), f"{column}: the audit log verifies")
        shutil.rmtree(journal)


def one_writer(run):
    """A supervisor ends with its command, so what grows in it shows only within a long one."""
    counts = run.size((8_000, 100_000), (200, 1_000))
    for column, flags in run.columns():
        top, counted = run.directory(column), []
        with run.serve("shell", top, "--undo", "--audit-log", run.scratch / f"{column}.log", *flags) as server:
            call = server.start("run_command", command=["python3", "-c", BATCHES, *map(str, counts)], timeout=600)
            for batch in range(len(counts)):
                eventually((top / f"done{batch}").exists, 5 * LONG)
                counted.append(min(census(server) for _ in range(5)))  # a look at the command takes a descriptor
                (top / f"go{batch}").touch()
            run.expect(not server.reply(call)["result"].get("isError"), f"{column}: every write succeeds")
        warm, end = counted
        run.say(f"{counts[1]:,} writes in one command, {column}", changes(warm, end))
        no_more = end.descriptors <= warm.descriptors and end.threads <= warm.threads
        run.expect(no_more and end.memory <= warm.memory + SLACK, f"{column}: nothing grows within a command")


def large_changes(run):
    """More is deleted than the journal may hold. A quick run pads each change with a sparse file instead."""
    top, size = run.directory("work"), run.size(400 << 20, 1 << 20)
    with run.serve("shell", top, "--undo") as server:
        for _ in range(8):
            (top / "file").write_bytes(os.urandom(1 << 20) * (size >> 20))
            server.ok("run_command", command="rm file")
            kept = sorted(run.scratch.glob("state/safemcp/undo/*/*"))
            held = sum(path.stat().st_size for change in kept for path in change.iterdir())
            run.expect(held <= MAX_TOTAL_BYTES, "the journal stays within its bytes")
            with open(kept[-1] / "padding", "wb") as padding:
                padding.truncate((400 << 20) - size)
        server.ok("undo_change")
    run.say(f"8 deletions of {size >> 20} MiB", f"the journal holds {len(kept)} changes, {held >> 20} MiB")
    run.expect(kept[0].name != "1" and (top / "file").stat().st_size == size, "the oldest go, and the last is undone")


def git(run):
    top = run.directory("work")
    (top / "a.txt").write_text("first\n")
    for words in (["init"], ["add", "."], ["-c", "user.name=Ada", "-c", "user.email=a@b", "commit", "-m", "Begin"]):
        subprocess.run(["git", "-C", top, "-c", "commit.gpgsign=false", *words], check=True, capture_output=True)
    (top / "a.txt").write_text("second\n")

    def lane(number):
        kinds = [("git_status", "a.txt"), ("git_log", "Begin"), ("git_diff_unstaged", "+second")]
        for tool, wanted in itertools.islice(itertools.cycle(kinds), number, None):
            yield tool, {"repo_path": str(top)}, wanted

    with run.serve("git", "-r", top) as server:
        hold_steady(run, "git", server, lane, run.size(2_000, 64), run.size(500, 64), POOL)


SCENARIOS = [calls, commands, writes, one_writer, large_changes, git]
