"""The parts of reading and editing that need no server."""

import io
import re
import tempfile
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safemcp import ToolError
from safemcp_filesystem.text import line_ranges
from safemcp_filesystem.text.diff import hunks
from safemcp_filesystem.text.document import Document
from safemcp_filesystem.text.encoding import SAMPLE, UTF8, NotText, identify, identify_whole
from safemcp_filesystem.text.grep import Grep
from safemcp_filesystem.text.regex import Pattern

CODECS = st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])


def document_of(data):
    return Document(data, identify_whole(data))


@pytest.mark.parametrize(
    "data", [bytes(100), bytes(range(256)), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"a b\0one\0three\0"]
)
def test_binary_is_detected(data):
    with pytest.raises(NotText):
        identify(data)


@pytest.mark.parametrize(("char", "inside"), [("é", 1), ("€", 2), ("😀", 3)])
def test_a_sample_may_end_inside_a_character(char, inside):
    data = b"a" * (SAMPLE - inside) + char.encode()
    assert identify(data[:SAMPLE]) == UTF8
    pattern = Pattern(char, literal=True, ignore_case=False, checkpoint=lambda: None)
    grep = Grep(pattern, context=0, named=None, checkpoint=lambda: None)
    assert any(grep.search("f", data[:SAMPLE], io.BytesIO(data[SAMPLE:])))
    assert not grep.guesses


@pytest.mark.parametrize("edge", [SAMPLE, 2 * SAMPLE + 8])
@pytest.mark.parametrize("tail", [0, 127])
def test_a_character_cut_by_any_window_is_still_utf8(edge, tail, monkeypatch):
    monkeypatch.setattr(line_ranges, "CHUNK", 8)
    for start in ("", "é"):
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(start.encode().ljust(edge - 3, b"a") + "😀".encode() + b"a" * tail)
            text = line_ranges.TextFile(file.fileno(), lambda scanned: None)
            text.check_encoding()
            assert text.read(line_ranges.WHOLE, SAMPLE).startswith(start + "a")
            assert "😀" in text.read(line_ranges.WHOLE, 4 * SAMPLE)
            assert text.encoding == UTF8


def test_a_short_file_that_ends_in_an_accent_is_not_a_cut_sample():
    assert identify(b"caf\xe9").basis == "guess"


@given(st.text("ab\n\u0a00\u010a😀", max_size=60), CODECS, st.sampled_from(["\n", "\r\n"]), st.integers(1, 9))
def test_selections_agree_with_slicing(body, codec, ending, count):
    text = "\ufeff" + body
    lines = text.removesuffix("\n").split("\n")
    with tempfile.TemporaryFile(buffering=0) as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_ranges, "CHUNK", 8)
        file.write(text.replace("\n", ending).encode(codec))
        read = line_ranges.TextFile(file.fileno(), lambda scanned: None).read
        assert read(line_ranges.Selection(limit=count), 9999) == "\n".join(lines[:count])
        assert read(line_ranges.Selection(tail=count), 9999) == "\n".join(lines[-count:])
        numbered = [f"{number:6}\t{line}" for number, line in enumerate(lines, 1)]
        assert read(line_ranges.Selection(tail=count, numbered=True), 9999) == "\n".join(numbered[-count:])
        if count <= len(lines):
            assert read(line_ranges.Selection(offset=count, limit=2), 9999) == "\n".join(lines[count - 1 : count + 1])


def patched(before, diff):
    old, new, position = before.splitlines(keepends=True), [], 0
    for line in diff:
        if header := re.match(r"@@ -(\d+),(\d+)", line):
            start = int(header[1]) - (header[2] != "0")
            new, position = new + old[position:start], start
            continue
        content = line[1:].replace("\n\\ No newline at end of file\n", "")
        if line[0] != "+":
            assert old[position] == content
            position += 1
        if line[0] != "-":
            new.append(content)
    return "".join(new + old[position:])


@given(st.text("ab\n\n", max_size=150), st.text("ab\n\n", max_size=150), st.sampled_from([1, 3, 1200]))
def test_a_diff_applies_whatever_the_effort(before, after, effort):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_EXACT_EDITS", "_EDITS_PER_ROUND", "_ROUNDS"):
            patch.setattr(f"safemcp_filesystem.text.diff.{name}", effort)
        assert patched(before, hunks(before, after)) == after


def test_thousands_of_changes_still_give_a_tight_diff():
    before = "".join(f"old {n}\n" + "same\n" * 3 for n in range(3000))
    diff = list(hunks(before, before.replace("old", "new")))
    assert patched(before, diff) == before.replace("old", "new")
    assert sum(line[0] == "-" for line in diff) == 3000


@given(st.text("aé \r\n", max_size=30), st.text("aé \r\n", max_size=30), CODECS)
def test_an_edit_changes_only_its_own_bytes(left, right, codec):
    document = document_of(f"\ufeff{left}OLD{right}".encode(codec))
    document.replace("OLD", "new")
    assert document.encode() == f"\ufeff{left}new{right}".encode(codec)


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("a\r\nb\nc\r\nd\n", "a\nb\nc\n", "a\nx\nb\nc\n", "a\r\nx\r\nb\nc\r\nd\n"),
        ("a\r\nb\nc\r\nd\n", "a\nb\n", "b\n", "b\nc\r\nd\n"),
        ("e\u0301 u\u0308\n", "\xfc", "x", "e\u0301 x\n"),
        ("a\rb\r", "a\nb", "a\nx\nb", "a\rx\rb\r"),
        ("a\r\nb\r\n", "a\r", "x\r", "x\r\nb\r\n"),
        (
            "    if a:\n        b\n",
            "if a:\n    b",
            "if a:\n    if c:\n        b\nd",
            "    if a:\n        if c:\n            b\n    d\n",
        ),
        ("\tif a:\n\t\tb\n", "if a:\n  b", "if a:\n  if c:\n    b", "\tif a:\n\t\tif c:\n\t\t\tb\n"),
        ("\tb\n", "    b", "    if c:\n        b", "\tif c:\n\t\tb\n"),
        ("  a \n    b\n  c\n", "a\nb\nc", "a\nx\nc", "  a \n    x\n  c\n"),
        ("    a\n    b\nc\n", "  a\n  b\n", "", "c\n"),
        ("    a\n    b\nc\n", "  a\n  b\n", "  x\n", "    x\nc\n"),
        ("\ufeffa\nb\n", "  a\n  b", "  x\n  b", "\ufeffx\nb\n"),
    ],
)
def test_endings_and_indentation(before, old, new, after):
    document = document_of(before.encode())
    document.replace(old, new)
    assert document.encode().decode() == after


@given(*[st.text("ab \t\r\n", max_size=size) for size in (40, 6, 10)], st.booleans())
def test_any_edit_is_made_or_refused_cleanly(text, old, new, everywhere):
    document = document_of(text.encode())
    try:
        document.replace(old, new, everywhere=everywhere)
    except ToolError:
        assert document.encode() == text.encode()
    else:
        assert document.encode().decode().replace("\r", "\n").split() == document.text.split()


def test_a_bom_and_white_space_do_not_match_a_blank_line():
    with pytest.raises(ToolError, match="Could not find"):
        document_of("\ufeffa\n".encode()).replace("\ufeff\n", "b")


@given(st.lists(st.sampled_from(["a", " ", "é", "e", "ệ", "한", "하", "が", "か"]), max_size=300), st.randoms())
def test_an_edit_does_the_same_however_accents_are_stored(letters, choose):
    def respelled(text):
        return "".join(unicodedata.normalize(choose.choice(["NFC", "NFD"]), letter) for letter in text)

    text = "".join(letters) + "a"
    start = choose.randrange(len(text))
    old = text[start : start + choose.randint(1, 4)]
    document = document_of(respelled(text).encode())
    document.replace(respelled(old), "X", everywhere=True)
    assert unicodedata.normalize("NFC", document.encode().decode()) == text.replace(old, "X")


def test_no_step_of_a_slow_pattern_is_long():
    steps = []
    pattern = Pattern(
        "[ab]*a" + "[ab]{1000}" * 9 + "c", literal=False, ignore_case=False, checkpoint=lambda: steps.append(1)
    )
    assert pattern.find(b"x" * 1_000_000, 0, 1_000_000) is None
    assert len(steps) > 1_000_000 // 16_384
    assert pattern.reach > 9002  # the shortest match
