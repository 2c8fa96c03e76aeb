import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safemcp import Policy, Root, ToolError
from safemcp_filesystem._locating import Locator, locate
from safemcp_filesystem._names import shown, unshown

PIECES = [b"\\", b"x", b"5c", b"0a", b"e9", b"\n", b"\xe9", b"\xc3", b"\xa9", b"\xc2\x85", b"\xe2\x80\xa8", b"a"]


@pytest.fixture
def files(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    with Root(Policy(write=[tmp_path / "first", tmp_path / "second"])) as root:
        yield root


@given(st.lists(st.sampled_from(PIECES)).map(b"".join) | st.binary())
def test_every_name_is_one_valid_line_and_comes_back(raw):
    name = os.fsdecode(raw)
    text = shown(name).encode().decode()
    assert len(text.splitlines()) <= 1
    assert unshown(text) == name


@pytest.mark.parametrize("name", ["a b.txt", "日本語", "a\\b", "dev\\x2dsda.mount", "9.41\u202fAM"])
def test_ordinary_names_are_left_alone(name):
    assert shown(name) == unshown(name) == name


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("", "first"),
        (".", "first"),
        ("a//b/./c/../", "first/a/b"),
        ("../second/x", "second/x"),
        ("../elsewhere", "elsewhere"),
        ("~", "second"),
        ("~/x", "second/x"),
        ("~root", "first/~root"),
        ("C:x", "first/C:x"),
    ],
)
def test_locate(files, tmp_path, monkeypatch, path, meant):
    monkeypatch.setenv("HOME", str(tmp_path / "second"))
    assert locate(files, path) == str(tmp_path / meant)


@pytest.mark.parametrize("path", ["C:", "c:\\x", "C:/x"])
def test_drive_paths_are_refused(files, path):
    with pytest.raises(ToolError) as caught:
        locate(files, path)
    assert str(caught.value) == f"Access denied - Windows-style path received on a POSIX host: {path}"


def test_missing_components_match_by_unicode_equivalence(files, tmp_path):
    (tmp_path / "first/cafe\u0301").mkdir()
    assert locate(files, "caf\xe9/n\xe9w") == f"{tmp_path}/first/cafe\u0301/n\xe9w"
    (tmp_path / "first/caf\xe9").mkdir()
    assert locate(files, "caf\xe9/x") == f"{tmp_path}/first/caf\xe9/x"


def test_two_equivalent_names_are_ambiguous(files, tmp_path):
    (tmp_path / "first/A\u030a").touch()
    (tmp_path / "first/\u212b").touch()
    with pytest.raises(ToolError, match="Ambiguous Unicode path component: \xc5"):
        locate(files, "\xc5")


def test_many_missing_names_cost_one_listing(files, tmp_path, monkeypatch):
    (tmp_path / "first/re\u0301sume\u0301").touch()
    (tmp_path / "first/9\u202fAM").touch()
    (tmp_path / "first/again").symlink_to(".")
    listed, scandir = [], files.scandir
    monkeypatch.setattr(files, "scandir", lambda path: listed.append(path) or scandir(path))
    locator = Locator(files)
    for number in range(50):
        missing = locator.locate("again/" * (number % 3) + f"absent \xe9 {number}")
        assert locator.suggestion(missing) == ""
    assert locator.locate("r\xe9sum\xe9") == f"{tmp_path}/first/re\u0301sume\u0301"
    assert "U+202F" in locator.suggestion(locator.locate("9 AM"))
    assert listed == [f"{tmp_path}/first"]
