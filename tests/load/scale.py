"""Each kind of work at its usual size, then at ten times that: its time, its memory, and cancelling it.

Growth is judged by the processor time of the server's tree, which other work disturbs less than the clock.
"""

import os
import shutil
import time
from pathlib import Path

import psutil

import loopback
from load.probes import COLUMNS, LONG, cancel, census, clocks, settle, spent, spent_in_all
from waiting import eventually
from wire import text_of

MOST_GROWTH = 20  # for ten times the work. Caches make it more than 10, and a quadratic cost would make it 100.
SLACK = 32  # MiB that the peak may rise by
PER_NAME = 700  # bytes: a directory is sorted, so its names are all in memory at once


def timed(server, tool, arguments, wanted):
    since, began = clocks(server), time.monotonic()
    answer = text_of(server.call(tool, **arguments))
    seconds = time.monotonic() - began
    assert wanted in answer, f"{tool} answered {answer[-300:]!r}"
    return seconds, spent(server, since)


def compare(run, label, small, large, most=MOST_GROWTH):
    wall, processor = (after / before for before, after in zip(small, large, strict=True))
    run.say(label, f"{small[0]:.3f} -> {large[0]:.3f} s: x{wall:.1f}, processor x{processor:.1f}")
    run.expect_in_time(processor <= most, f"{label}: time grows no faster than the work")


def bounded(run, label, before, after, slack=SLACK):
    run.say(f"{label}: peak memory", f"{before:.0f} -> {after:.0f} MiB")
    run.expect(after <= before + slack, f"{label}: memory is bounded")


def interrupt(run, label, server, tool, arguments, *, after=0.0, when=None):
    """Cancel a call once it has used so much processor time, or `when()` holds, and see the whole tree fall idle."""
    since, number = clocks(server), server.start(tool, **arguments)

    def under_way():
        server.request("ping")
        return number in server.replies or (when() if when else spent(server, since) >= after)

    eventually(under_way, 5 * LONG)
    began = time.monotonic()
    cancel(server, number)
    seconds = settle(server) - began
    server.request("ping")
    finished = "result" in server.replies.pop(number, {})
    run.say(f"{label}: cancelled", "it had finished" if finished else f"idle after {seconds:.2f} s")
    run.expect_in_time(seconds <= 1, f"{label}: cancelling takes effect within a second")
    return not finished


def grow(run, label, server, work, sizes, slack=SLACK, most=MOST_GROWTH):
    """`work(size)` maps a name to a tool, its arguments and a text that the answer must hold."""
    times, peaks = [], []
    for size in sizes:
        turns = range(run.size(3, 1))
        times.append({name: min(timed(server, *call) for _ in turns) for name, call in work(size).items()})
        settle(server)
        peaks.append(census(server).peak)
    for name, (tool, arguments, _) in work(sizes[1]).items():
        compare(run, f"{label}, {name}", times[0][name], times[1][name], most)
        if times[1][name][0] > 0.2:  # a shorter call is over before it can be cancelled
            interrupt(run, f"{label}, {name}", server, tool, arguments, after=times[1][name][1] / 10)
    bounded(run, label, *peaks, slack)


def make_files(top, count, width):
    """`width` to a directory. The last in a walk's order holds the needle."""
    for number in range(count):
        if number % width == 0:
            directory = f"{top}/{number // width // 100:03}/{number // width % 100:02}"
            os.makedirs(directory)
        fd = os.open(f"{directory}/file{number:06}.txt", os.O_WRONLY | os.O_CREAT)
        if width < count or number == count - 1:
            os.write(fd, b"needle\n" if number == count - 1 else b"some text\n" * 50)
        os.close(fd)


def searches(path, last):
    return {
        "search_files": ("search_files", {"path": path, "pattern": f"**/{last}"}, last),
        "search_content": ("search_content", {"path": path, "pattern": "need+le"}, f"{last}:1:needle"),
        "directory_tree": ("directory_tree", {"path": path}, '"name"'),
    }


def need_room(place, size):
    assert shutil.disk_usage(place).free > 2 * size, f"{place} needs {2 * size / 1e9:.1f} GB free"


def delete_each(run, label, server, paths, most=MOST_GROWTH):
    calls = [("delete_path", {"path": str(path), "recursive": True}, "Successfully") for path in paths]
    compare(run, f"{label}, delete_path", *(timed(server, *call) for call in calls), most)


def tree(run):
    sizes = run.size((50_000, 500_000), (1_000, 10_000))
    need_room(run.bulk, sum(sizes) * 4096)
    tops = [run.directory(run.bulk / str(size)) for size in sizes]
    label, first = f"{sizes[1]:,} files", []
    for top, size in zip(tops, sizes, strict=True):
        make_files(top, size, 20)
        with run.serve("shell", top) as server:
            server.ok("run_command", command="true")  # it waits for the index of guarded paths
            helpers = spent(server, {server.process.pid: clocks(server)[server.process.pid]})
            commands = sorted(timed(server, "run_command", {"command": "echo ran"}, "ran")[0] for _ in range(21))
            settle(server)
            first.append((helpers, commands[10] * 1000, census(server).peak))
    (index, each, peak), (index10, each10, peak10) = first
    run.say(f"{label}, shell", f"index {index:.2f} -> {index10:.2f} s; a command {each:.1f} -> {each10:.1f} ms")
    run.expect_in_time(index10 <= MOST_GROWTH * index, f"{label}: indexing grows no faster than the work")
    # The launcher keeps each directory's name, and two forks of it wait for the next command.
    bounded(run, f"{label}, shell", peak, peak10, SLACK + 3 * PER_NAME * sizes[1] / 20 / 2**20)
    with run.serve("filesystem", run.bulk) as server:
        grow(run, label, server, lambda size: searches(str(size), f"file{size - 1:06}.txt"), sizes)
        delete_each(run, label, server, tops)


def wide(run):
    sizes = run.size((50_000, 500_000), (1_000, 10_000))
    label = f"{sizes[1]:,} in a directory"
    for size in sizes:
        make_files(run.directory(run.bulk / str(size)), size, size)

    def work(size):
        path = f"{size}/000/00"
        listings = {
            tool: (tool, {"path": path}, "file000000") for tool in ("list_directory", "list_directory_with_sizes")
        }
        return searches(path, f"file{size - 1:06}.txt") | listings

    with run.serve("filesystem", run.bulk) as server:
        grow(run, label, server, work, sizes, SLACK + PER_NAME * sizes[1] / 2**20)
        top = run.bulk / f"{sizes[1]}/000/00"
        arguments, first = {"path": str(top), "recursive": True}, top / "file000000.txt"
        interrupt(run, f"{label}, delete_path", server, "delete_path", arguments, when=lambda: not first.exists())


def deep(run):
    sizes, top = run.size((200, 2_000), (20, 200)), run.bulk
    label = f"{sizes[1]:,} levels"
    for size in sizes:
        fd = os.open(run.directory(run.bulk / str(size)), os.O_RDONLY)
        for _ in range(size):  # by descriptor, since the whole path is longer than a system call takes
            os.mkdir("dir", dir_fd=fd)
            fd, above = os.open("dir", os.O_RDONLY, dir_fd=fd), fd
            os.close(above)
        Path(f"/proc/self/fd/{fd}/last").write_text("needle\n")
        os.close(fd)

    def work(size):
        read = "read_text_file", {"path": f"{size}/{'dir/' * size}last"}, "needle"
        return searches(str(size), "last") | {"read_text_file": read}

    # At each open, Landlock climbs to the grant. So the kernel's work grows as the depth squared; ours must not.
    for name, flags, most in [(label, [], 100), (f"{label}, no Landlock", ["--without", "landlock"], MOST_GROWTH)]:
        with run.serve("filesystem", top, *flags) as server:
            grow(run, name, server, work, sizes, most=most)
            copies = [{"source": str(size), "destination": f"copy{size}"} for size in sizes]
            compare(run, f"{name}, copy_file", *(timed(server, "copy_file", each, "Success") for each in copies), most)
            delete_each(run, name, server, [f"copy{size}" for size in sizes], most)
    for column, flags in COLUMNS.items():
        with run.serve("shell", top, *flags) as server:
            answer = server.ok("run_command", command=f"mkdir -p ~/$(printf 'dir/%.0s' {{1..{sizes[1]}}}) && echo made")
        left = os.listdir(run.scratch / "temp")
        run.say(f"{label} in HOME, {column}", f"{len(left)} private directories left after closing")
        run.expect("made" in answer and not left, f"{column}: a deep tree is no obstacle to commands or to cleaning up")


def make_sparse(path, size):
    """128 KiB of text every 8 MB, and holes, which the server reads like any other bytes. Returns how many lines."""
    text, lines = (b"x" * 63 + b"\n") * 2048, 2
    with open(path, "wb") as file:
        for offset in range(0, size - 2 * len(text), 8_000_000):
            file.seek(offset)
            file.write(text)
            lines += 2048
        file.seek(size - 8)
        file.write(b"\nneedle\n")
    return lines


def file(run):
    sizes = run.size((10**9, 10**10), (2 * 10**7, 2 * 10**8))
    need_room(run.scratch, sizes[1])
    top, disk, label = run.bulk, run.directory("work"), f"{sizes[1] / 1e9:g} GB file"
    lines = {size: make_sparse(top / str(size), size) for size in sizes}

    def work(size):
        path = {"path": str(size)}
        return {
            "tail": ("read_text_file", path | {"tail": 1}, "needle"),
            "last line by offset": ("read_text_file", path | {"offset": lines[size]}, "needle"),
            "search_content": ("search_content", path | {"pattern": "need+le"}, f":{lines[size]}:needle"),
            "sha256": ("get_file_info", path | {"sha256": True}, "sha256: "),
        }

    def written():
        return psutil.Process(server.process.pid).io_counters().write_chars

    with run.serve("filesystem", top, disk) as server:
        grow(run, label, server, work, sizes)
        # At the very end, when most is waiting for the disk and there is most to take back.
        arguments, mark = {"source": str(sizes[1]), "destination": f"{disk}/copy"}, written() + 0.9 * sizes[1]
        interrupt(run, f"{label}, copy_file", server, "copy_file", arguments, when=lambda: written() > mark)
        whole = all(path.stat().st_size in sizes and path.name[0] != "." for path in disk.iterdir())
        run.expect(whole, "a cancelled copy leaves nothing partial")

        # No machine gets through this one, so here even a quick run shows that the work stops.
        make_sparse(top / "endless", 10**6)
        os.truncate(top / "endless", 10**13)
        lines["endless"] = 10**9
        for name, (tool, arguments, _) in work("endless").items():
            run.expect(interrupt(run, f"10 TB file, {name}", server, tool, arguments, after=0.1), f"{name} stops")


def output(run):
    sizes = run.size((10**9, 10**10), (2 * 10**7, 2 * 10**8))

    def work(size):
        command = f"head -c {size} /dev/zero; echo last"
        return {"run_command": ("run_command", {"command": command, "timeout": 600}, "last")}

    for column, flags in COLUMNS.items():
        with run.serve("shell", run.directory("work"), *flags) as server:
            server.ok("run_command", command="true")
            grow(run, f"{sizes[1] / 1e9:g} GB printed, {column}", server, work, sizes)
            endless = {"command": "trap '' TERM; yes", "timeout": 600}
            stopped = interrupt(run, f"yes, deaf to SIGTERM, {column}", server, "run_command", endless, after=0.2)
            run.expect(stopped, f"{column}: a cancelled command stops")


def timed_with_ended(server, tool, arguments, wanted):
    """As `timed`, for work whose processes end with it."""
    settle(server)
    before = spent_in_all(server)
    seconds, _ = timed(server, tool, arguments, wanted)
    settle(server)
    return seconds, spent_in_all(server) - before


def brokered(run):
    sizes = run.size((5_000, 50_000), (50, 500))
    for column, flags in run.columns():
        top, times = run.directory(run.bulk / column), {}
        with run.serve("shell", top, "--undo", "--audit-log", run.scratch / f"{column}.log", *flags) as server:
            for size in sizes:
                making = f"mkdir tree && for ((n = 0; n < {size}; n++)); do echo $n > tree/$n; done && echo made"
                steps = {
                    "made": ("run_command", {"command": making, "timeout": 600}, "made"),
                    "deleted": ("run_command", {"command": "rm -r tree && echo gone", "timeout": 600}, "gone"),
                    "brought back by undo": ("undo_change", {}, "Undid"),
                }
                for name, call in steps.items():
                    times.setdefault(name, []).append(timed_with_ended(server, *call))
                whole = all((top / f"tree/{n}").read_text() == f"{n}\n" for n in range(size))
                run.expect(whole, f"{column}: undo brings every file back")
                shutil.rmtree(top / "tree")
        for name, pair in times.items():
            compare(run, f"{sizes[1]:,} files {name}, {column}", *pair)


def connections(run):
    sizes = run.size((1_000, 10_000), (20, 200))
    for column, flags in run.columns():
        with (
            loopback.tcp(loopback.echo) as echo,
            run.serve("shell", run.directory("work"), "--allow-host", echo.host, *flags) as server,
        ):
            turn = f"exec 3<>/dev/tcp/127.0.0.1/{echo.port} && echo back >&3 && read -u 3 || exit"
            loops = [f"for ((n = 0; n < {size}; n++)); do {turn}; done; echo $REPLY" for size in sizes]
            times = [
                timed_with_ended(server, "run_command", {"command": each, "timeout": 600}, "back") for each in loops
            ]
        compare(run, f"{sizes[1]:,} connections, {column}", *times)
        run.expect(echo.connections == sum(sizes), f"{column}: every connection arrives")


def relay(run):
    def calls(count, text=""):
        since, began = clocks(server), time.monotonic()
        for _ in range(count):
            assert server.ok("act", text=text) == "done"
        return time.monotonic() - began, spent(server, since)

    counts, sizes = run.size((5_000, 50_000), (50, 500)), run.size((5 * 10**6, 5 * 10**7), (10**5, 10**6))
    with run.relay(run.directory("work"), "--audit-log", run.scratch / "log") as server:
        few, before = calls(counts[0]), census(server).peak
        compare(run, f"{counts[1]:,} relayed calls", few, calls(counts[1]))
        bounded(run, f"{counts[1]:,} relayed calls", before, census(server).peak)
        compare(run, f"a relayed call of {sizes[1] / 1e6:g} MB", *(calls(3, "x" * size) for size in sizes))


SCENARIOS = [tree, wide, deep, file, output, brokered, connections, relay]
