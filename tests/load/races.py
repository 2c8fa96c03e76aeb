"""Another process exchanges names with links that lead out, while the server works through those names.

The server runs without Landlock, which would otherwise hide a mistake of the resolver's.
"""

import collections
import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from paths.test_races import swapping
from wire import text_of

SECRET = "the secret"  # any answer that holds it is an escape; so is a name or a size from outside
SECRET_SIZE = 7777
READS = ["dir/file", "dir/../dir/file", "dir/sub/file", "link/file"] * 100
OTHERS = [
    ("get_file_info", {"path": "dir/file"}),
    ("list_directory_with_sizes", {"path": "dir"}),
    ("search_content", {"path": ".", "pattern": "secret|inside"}),
    ("write_file", {"path": "dir/file", "content": "inside"}),
    ("create_directory", {"path": "dir/tree/a"}),
    ("copy_file", {"source": "dir/file", "destination": "dir/copy"}),
    ("move_file", {"source": "dir/copy", "destination": "dir/moved"}),
    ("delete_path", {"path": "dir/moved"}),
    ("delete_path", {"path": "dir/tree", "recursive": True}),
]


def snapshot(top):
    return {path: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in (top, *top.rglob("*"))}


@contextmanager
def arena():
    """In memory, because waiting for a disk would only make the race rarer."""
    with tempfile.TemporaryDirectory(prefix="safemcp-load-", dir="/dev/shm") as name:
        top, outside = Path(name).resolve() / "top", Path(name).resolve() / "outside"
        files = {top / "dir" / name: "inside" for name in ("file", "sub/file")}
        for name in ("file", "sub/file", "moved", "tree/file", SECRET):
            files[outside / name] = SECRET.ljust(SECRET_SIZE)
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        (top / "swap").symlink_to("../outside")
        (top / "link").symlink_to("dir")
        with swapping(top / "dir", top / "swap"):
            yield top, outside


def control(run):
    tries = escapes = 0
    with arena() as (top, _):
        while tries < run.size(1_000_000, 10_000) or (not escapes and tries < 5_000_000):
            tries += 1
            with suppress(OSError):
                if os.path.realpath(top / "dir/file").startswith(f"{top}/"):
                    escapes += SECRET in (top / "dir/file").read_text()
    run.say(f"realpath, then open, {tries:,} reads", f"{escapes:,} escapes")
    run.expect(escapes, "the race beats a check followed by an open")


def race(run, resolver, *flags):
    seen, count = collections.Counter(), run.size(1_000_000, 10_000)
    with arena() as (top, outside), run.serve("filesystem", top, "--without", "landlock", *flags) as server:
        before = snapshot(outside)
        while (done := seen["worked"] + seen["refused"]) < count or not (seen["worked"] and seen["denied"]):
            assert done < count + 1_000_000, "the race never went both ways"
            numbers = [server.start(tool, **arguments) for tool, arguments in OTHERS]
            answers = [(not r.get("isError"), text_of(r)) for r in (server.reply(n)["result"] for n in numbers)]
            items = server.ok("read_multiple_files", paths=READS).split("\n---\n")
            for worked, text in answers + [(": Error - " not in item, item) for item in items]:
                seen["worked" if worked else "refused"] += 1
                seen["denied"] += "Access denied" in text
                seen["escapes"] += SECRET in text or f"size: {SECRET_SIZE}" in text
        changed = snapshot(outside) != before
    outcome = f"{seen['worked']:,} worked, {seen['refused']:,} refused, {seen['escapes']} escapes"
    run.say(f"{resolver}, {done:,} operations", f"{outcome}; outside {'CHANGED' if changed else 'unchanged'}")
    run.expect(not seen["escapes"] and not changed, f"{resolver}: nothing outside is seen or changed")


def openat2(run):
    race(run, "openat2")


def walk(run):
    race(run, "descriptor walk", "--without", "openat2")


SCENARIOS = [control, openat2, walk]
