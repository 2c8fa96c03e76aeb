"""A large search rules files out as bytes, in worker processes. Neither may change its answer."""

import os
import random
import shutil
import signal
import sys
import types

import psutil
import pytest

from safemcp import Policy, Root
from safemcp.server._sieve import sift
from safemcp_filesystem.text.regex import _compile
from safemcp_filesystem.tools.search_content import search_content
from waiting import eventually, gone
from wire import Wire, script

BLOCK = 64 * 1024
SLOW = "[ab]*a" + "[ab]{1000}" * 9 + "c"
ODD_LINES = ["needle", "a NEEDLE b", "caf\u00e9", "cafe\u0301", "\u212aelvin", "\ufeffneedle", "", "needle\r", "a\0b"]
CODECS = ["utf-8"] * 40 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]
SEARCHES = [
    {"pattern": "needle", "literal": True},
    {"pattern": "^needle$", "context": 2},
    {"pattern": "needle", "ignoreCase": True, "limit": 40, "offset": 150},
    {"pattern": "caf\u00e9", "encoding": "cp1252"},
    {"pattern": "Kelvin", "gitignore": False},
    {"pattern": r"\w+dle\b", "include": ["*1.txt", "*2.txt", "*3.txt", "*4.txt", "*5.txt", "*6.txt"]},
    {"pattern": "^$", "limit": 100},
]


def content(choose):
    lines = ["plain text"] * choose.randint(0, 5)
    if choose.random() < 0.6:
        lines.insert(choose.randint(0, len(lines)), choose.choice(ODD_LINES))
    ending = choose.choice(["\n", "\n", "\n", "\r\n", "\r"])
    text = ending.join(lines) + choose.choice(["", ending])
    if choose.random() < 0.05:  # so that the text lies across the end of a block
        filler = choose.choice(["x", "x" * 99 + ending]) * BLOCK
        text = filler[: BLOCK - choose.randint(0, 30)] + text
    if choose.random() < 0.005:
        return text.encode() + "Un caf\u00e9 tr\u00e8s appr\u00e9ci\u00e9\n".encode("cp1252")
    return text.encode(choose.choice(CODECS))


def make_tree(top, seed):
    choose = random.Random(seed)
    directories = [top]
    for number in range(900):
        if choose.random() < 0.1:
            directories.append(choose.choice(directories[-3:]) / f"d{number}")
            directories[-1].mkdir()
        suffix = choose.choice(["txt"] * 18 + ["log", "secret"])
        (choose.choice(directories[-5:]) / f"{choose.choice('af')}{number}.{suffix}").write_bytes(content(choose))
    (top / ".gitignore").write_text("*.log\n")
    (top / "z-link.txt").symlink_to(next(top.rglob("*.secret")))
    os.mkfifo(top / "z-fifo.txt")
    (top / "z-locked").mkdir(mode=0)


def unsifted(top, arguments):
    """The answer if every file is decoded and searched, in this process."""
    with Root(Policy(read=[top], deny=["*.secret"])) as files:
        call = types.SimpleNamespace(
            files=files, max_output=1 << 20, checkpoint=lambda: None, sift=lambda entries, rules_out: entries
        )
        answer = search_content(call, str(top), **arguments)
    return answer.text + "".join(f"\n[{note}]" for note in answer.notes)


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("sifting").resolve()
    (top / "mixed").mkdir()
    make_tree(top / "mixed", seed=19)
    (top / "slow").mkdir()
    for number in range(900):
        (top / "slow" / f"{number:03}").write_text("needle\n")
    (top / "slow" / "500").write_bytes(bytes(random.Random(0).choices(b"ab", k=60_000)) + b"\nneedle\n")
    yield top
    (top / "mixed/z-locked").chmod(0o700)


@pytest.fixture(scope="module")
def server(top):
    with Wire(script("safemcp-filesystem"), top, "--deny", "*.secret") as wire:
        yield wire


def begin_slow_search(server, top):
    """The call's id, and its workers, of which one is in the middle of a file."""
    process = psutil.Process(server.process.pid)
    id = server.start("search_content", path=str(top / "slow"), pattern=f"{SLOW}|needle", limit=1000)
    eventually(lambda: len(process.children()) > 1)
    return id, process.children()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", SEARCHES, ids=lambda arguments: ascii(arguments["pattern"]))
def test_the_answer_is_that_of_searching_every_file(server, top, arguments):
    process = psutil.Process(server.process.pid)
    descriptors = process.num_fds()
    answer = server.ok("search_content", path=str(top / "mixed"), **arguments)
    assert answer == unsifted(top / "mixed", arguments)
    assert answer.count("\n") > 10
    assert (process.children(), process.num_fds()) == ([], descriptors)


@pytest.mark.slow
def test_cancelling_ends_the_workers(server, top):
    id, _ = begin_slow_search(server, top)
    server.notify("notifications/cancelled", {"requestId": id})
    eventually(lambda: not psutil.Process(server.process.pid).children())
    assert server.ok("search_content", path=str(top / "slow"), pattern="needle", limit=1000).count(":needle") == 900


@pytest.mark.slow
def test_workers_end_with_a_server_that_is_killed(top):
    with Wire(script("safemcp-filesystem"), top) as server:
        _, workers = begin_slow_search(server, top)
        server.process.send_signal(signal.SIGKILL)
        eventually(lambda: all(gone(worker.pid) for worker in workers))


def test_a_short_read_is_not_the_end_of_a_file():
    """The files of /proc come a page at a time, and the stack is listed many pages down."""
    with Root(Policy(read=[f"/proc/{os.getpid()}"])) as files:
        entries = [entry for entry in files.scandir() if entry.name == "smaps"]
        kept = sift(entries, lambda read: b"[stack]" not in read(1 << 24), lambda: None)
        assert [entry.name for entry in kept] == ["smaps"]


def test_searches_share_no_regex():
    """A worker would wait for ever for a lock that another search held at the fork."""
    first, second = (_compile("needle", literal=False, ignore_case=False) for _ in range(2))
    assert first is not second


def test_files_whose_directory_has_gone_are_kept(tmp_path):
    for directory in "abc":
        (tmp_path / directory).mkdir()
        for number in range(160):
            (tmp_path / directory / f"{number:03}").touch()
    with Root(Policy(read=[tmp_path])) as files:
        entries = [entry for entry in files.walk() if entry.kind == "file"]
        shutil.rmtree(tmp_path / "b")
        assert list(sift(entries, lambda read: True, lambda: None)) == entries[160:320]


PRYING_SERVER = """
import os, socket, sys
from safemcp import Call, Policy, SafeServer

server, pid = SafeServer("prying", Policy(read=[sys.argv[1]])), os.getpid()
inherited = os.dup2(os.open(sys.argv[1], os.O_RDONLY), 200)

@server.tool(effects=["read"])
def count_confined(call: Call) -> str:
    "How many files were tested in a worker that could do none of these."
    def rules_out(read):
        for act in (lambda: open(sys.argv[2]), socket.socket, lambda: os.fstat(inherited)):
            try:
                act()
            except OSError:
                continue
            return False
        return os.getpid() != pid
    return str(900 - len(list(call.sift(call.files.walk(), rules_out))))

@server.tool(effects=["read"])
def lose_a_worker(call: Call) -> str:
    "The names that are left, although the worker that meets the long file dies."
    def rules_out(read):
        is_long = len(read(100)) == 100
        if is_long and os.getpid() != pid:
            os._exit(1)
        return is_long
    return " ".join(entry.name for entry in call.sift(call.files.walk(), rules_out))

server.run()
"""


@pytest.fixture(scope="module")
def prying(top):
    (outside := top / "outside.txt").write_text("private")
    assert outside.read_text() == "private"
    with Wire(sys.executable, "-c", PRYING_SERVER, top / "slow", outside) as wire:
        yield wire


@pytest.mark.slow
def test_workers_are_confined_and_hold_none_of_the_servers_descriptors(prying):
    assert prying.ok("count_confined") == "600"


@pytest.mark.slow
def test_nothing_is_lost_with_a_worker(prying):
    assert prying.ok("lose_a_worker").split() == [f"{number:03}" for number in range(900) if number != 500]
