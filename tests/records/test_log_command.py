"""`safemcp log verify` and `safemcp log show`."""

import json
import subprocess
from pathlib import Path

import pytest

from safemcp.records.chain import MAX_LINE, START, seal
from wire import script

VERSION_1 = Path(__file__).with_name("version-1.jsonl")
LINES = VERSION_1.read_bytes().splitlines(keepends=True)
ENTRIES = [json.loads(line) for line in LINES]


def resealed(entry, prev, **changes):
    return seal({key: value for key, value in entry.items() if key not in ("prev", "hash")} | changes, prev)


# What becomes of the log, and the first broken line.
TAMPERING = {
    "changed": ([*LINES[:2], LINES[2].replace(b"write_file", b"write_fils"), *LINES[3:]], 3),
    "changed and hashed again": ([*LINES[:2], resealed(ENTRIES[2], ENTRIES[1]["hash"], tool="x")[0], *LINES[3:]], 4),
    "removed": (LINES[:2] + LINES[3:], 3),
    "first removed": (LINES[1:], 1),
    "swapped": ([LINES[0], LINES[2], LINES[1], *LINES[3:]], 2),
    "doubled": (LINES[:3] + LINES[2:], 4),
    "field added": ([LINES[0].replace(b'"}\n', b'","tool":"x"}\n'), *LINES[1:]], 1),
    "blank line": ([LINES[0], b"\n", *LINES[1:]], 2),
    "binary": ([LINES[0], b"\xff\0\n"], 2),
    "nested": ([b"[" * 100_000 + b"\n"], 1),
    "endless": ([LINES[0], b"x" * (MAX_LINE + 1)], 2),
    "later version": ([seal({"v": 2}, START)[0]], 1),
    "two logs joined": (LINES + LINES, len(LINES) + 1),
}


@pytest.mark.parametrize("kind", TAMPERING)
def test_tampering_is_found(tmp_path, log_command, kind):
    lines, first = TAMPERING[kind]
    (log := tmp_path / "log").write_bytes(b"".join(lines))
    for action in ("verify", "show"):
        status, printed = log_command(action, log)
        assert status == 1
        assert f"line {first} is broken" in printed


def test_only_a_noted_hash_shows_a_cut_or_a_rewrite(tmp_path, log_command):
    noted, rewritten, prev = ENTRIES[-2]["hash"], [], START
    assert log_command("verify", VERSION_1, "--expect", noted.upper())[0] == 0
    for entry in ENTRIES:
        line, prev = resealed(entry, prev, principal="someone else")
        rewritten.append(line)
    for lines in (LINES[:3], rewritten, []):
        (log := tmp_path / "log").write_bytes(b"".join(lines))
        assert log_command("verify", log)[0] == 0
        assert log_command("verify", log, "--expect", noted)[0] == 1


@pytest.mark.parametrize(("name", "status", "message"), [("log", 1, "line 1 is broken"), ("missing", 2, "Cannot read")])
def test_the_exit_status(tmp_path, name, status, message):
    (tmp_path / "log").write_bytes(LINES[1])
    done = subprocess.run([script("safemcp"), "log", "verify", tmp_path / name], capture_output=True, text=True)
    assert done.returncode == status
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ([], lambda entry: True),
        (["--decision", "deny"], lambda entry: entry.get("decision") == "deny"),
        (["--operation", "done", "--effect", "write"], lambda entry: entry is ENTRIES[1]),
        (["--tool", "delete_path"], lambda entry: entry.get("tool") == "delete_path"),
        (["--resource", "*/a.txt"], lambda entry: entry.get("resource", "").endswith("/a.txt")),
        (["--since", ENTRIES[4]["time"]], lambda entry: entry["time"] >= ENTRIES[4]["time"]),
    ],
)
def test_filters(log_command, flags, wanted):
    expected = list(filter(wanted, ENTRIES))
    assert expected
    assert list(map(json.loads, log_command("show", VERSION_1, "--json", *flags)[1].splitlines())) == expected


def test_show_is_for_people(log_command):
    assert log_command("show", VERSION_1, "--principal", "nobody") == (0, "")
    line = log_command("show", VERSION_1)[1].splitlines()[1]
    assert line.endswith('write_file  allow write /srv/notes/a.txt  by "write /srv/notes"  operation done')


def test_show_copes_with_odd_fields(tmp_path, log_command):
    (log := tmp_path / "log").write_bytes(seal({"time": 5, "resource": 7, "tool": "\x1b"}, START)[0])
    assert log_command("show", log, "--since", "2026-01-01", "--resource", "7") == (0, '5  -  "\\u001b"  \n')
