"""The filesystem server and `Root`."""

import os
import subprocess
import sys
from contextlib import ExitStack

import peers
from safemcp import Root
from suites.rows import Row
from wire import Wire, script

UNCUT = ["--max-output", str(64 << 20)]


def filesystem(scratch, tree, count):
    for name, size in [("small.txt", 4096), ("large.txt", 1_000_000)]:
        (scratch / name).write_text(("The quick brown fox jumps over the lazy dog.\n" * size)[:size])
    command = [script("safemcp-filesystem"), *UNCUT, scratch, tree]

    def versus(work, target, turns, tool, **arguments):
        with Wire(*command) as ours, Wire(*peers.filesystem_reference(), scratch, tree) as theirs:
            calls = (lambda: ours.ok(tool, **arguments), lambda: theirs.ok(tool, **arguments))
            yield Row(work, "reference", target, turns, *calls)

    yield from versus("read 4 KiB", 0.8, 2000, "read_text_file", path=f"{scratch}/small.txt")
    yield from versus("read 1 MB", 0.5, 100, "read_text_file", path=f"{scratch}/large.txt")
    yield from versus(f"search_files, {count:,} files", 0.07, 10, "search_files", path=str(tree), pattern="**/*.py")
    yield from versus(f"directory_tree, {count:,} files", 1.0, 10, "directory_tree", path=str(tree))
    text = (scratch / "small.txt").read_text()
    yield from versus("write 4 KiB, ours synced", None, 200, "write_file", path=f"{scratch}/written.txt", content=text)


def start(scratch, tree, count):
    with ExitStack() as running:

        def serve(*command):
            return lambda: bool(running.enter_context(Wire(*command, scratch)).tools())

        def load():
            return subprocess.run([sys.executable, "-c", "import mcp.server"]).returncode == 0

        def stop(worked):
            running.close()
            return worked

        work, ours = "start, to the first tools/list", serve(script("safemcp-filesystem"))
        yield Row(work, "import mcp.server", 1.25, 20, ours, load, answer=stop)
        yield Row(work, "reference", None, 20, ours, serve(*peers.filesystem_reference()), answer=stop)


def library(scratch, tree, count):
    path = scratch / "a/b/c/file.txt"
    path.parent.mkdir(parents=True)
    path.touch()
    absolute = str(path)
    with Root(str(scratch)) as root:

        def ours():
            root.open("a/b/c/file.txt", "rb").close()

        def theirs():
            os.close(os.open(os.path.realpath(absolute), os.O_RDONLY))

        yield Row("Root.open and close", "realpath, os.open", 0.5, 20_000, ours, theirs)
