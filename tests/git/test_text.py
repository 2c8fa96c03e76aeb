"""Content that is not plain UTF-8: nothing is guessed, and `encoding` is obeyed."""

import unicodedata

import pytest

from git_scenes import stage

SAMPLES = {"cp1252": "clave=Contraseña", "gbk": "// 初始化串口", "shift_jis": "表示する", "iso2022_jp": "表示する"}
SHOWING = [
    ("show", {"revision": "HEAD:a"}),
    ("show", {"revision": "HEAD"}),
    ("diff_unstaged", {}),
    ("diff_staged", {}),
    ("diff", {"target": "HEAD"}),
    ("blame", {"path": "a"}),
    ("grep", {"pattern": "."}),
]


@pytest.fixture(scope="module")
def scene(either_git, make_repo, serve):
    yield from stage(make_repo, serve)


def edited(scene, line):
    repo = scene({"a": line + b"\n"})
    repo.write("a", line + b"\nstaged\n")
    repo.git("add", "a")
    repo.write("a", line + b"\nstaged\nunstaged\n")
    return repo


@pytest.mark.parametrize(("encoding", "text"), SAMPLES.items())
def test_every_tool_takes_an_encoding(scene, encoding, text):
    repo = edited(scene, text.encode(encoding))
    for tool, arguments in SHOWING:
        [block] = repo.blocks(tool, encoding=encoding, **arguments)
        assert text in block, tool
    assert repo.ok("grep", pattern=f"{text[-3]}[{text[-2]}].$", encoding=encoding) == f"a:1:{text}"
    assert repo.ok("grep", pattern=text.upper(), literal=True, ignore_case=True, encoding=encoding) == f"a:1:{text}"
    assert repo.ok("grep", pattern="^sta", encoding=encoding) == "a:2:staged"


def test_without_one_a_second_block_names_it(scene):
    repo = edited(scene, b"Contrase\xf1a")
    for tool, arguments in SHOWING:
        text, note = repo.blocks(tool, **arguments)
        assert "Contrase\\xf1a" in text and "`encoding`" in note and "not UTF-8" in note, tool
    text, note = repo.blocks("grep", pattern="Contraseña")
    assert text == "No matches found" and "`encoding`" in note
    assert "not ascii" in repo.blocks("show", revision="HEAD:a", encoding="ascii")[1]


def test_utf_8_has_no_second_block(scene):
    repo = edited(scene, ("\\xe9 " + "é" * 400).encode())  # grep cuts this line inside a letter
    for tool, arguments in [*SHOWING, ("grep", {"pattern": "ñ"})]:
        assert len(repo.blocks(tool, **arguments)) == 1, tool


def test_half_of_a_character_is_no_match(scene):
    repo = scene({"a": "表示\n".encode("shift_jis")})  # its second byte is a backslash
    assert repo.ok("grep", pattern="\\", literal=True, encoding="shift_jis") == "No matches found"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_no_guess(scene, encoding):
    repo = scene({"a": "\ufeffaño\r\n".encode(encoding), "bare": "año\r\n".encode(encoding)})
    assert repo.blocks("show", revision="HEAD:a") == ["año\r\n"]
    assert repo.blocks("show", revision="HEAD:bare", encoding=encoding) == ["año\r\n"]
    assert "git_show" in repo.error("grep", pattern="a", encoding=encoding)


def test_what_is_not_a_text_encoding(scene):
    repo = scene({"a": ""})
    for name in (
        "klingon",
        "base64",
        "rot13",
        "zlib",
        "idna",
        "punycode",
        "unicode_escape",
        "undefined",
        "a\0",
        "../x",
    ):
        assert "is not a text encoding" in repo.error("show", revision="HEAD:a", encoding=name)
    for tool, arguments in SHOWING:
        assert "is not a text encoding" in repo.error(tool, encoding="hex", **arguments)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_grep_finds_either_form(scene, form):
    repo = scene({name: unicodedata.normalize(name, "(résumé) 한글\n") for name in ("NFC", "NFD")})
    for pattern, arguments in [
        ("(résumé)", {"literal": True}),
        ("RÉSUMÉ", {"ignore_case": True}),
        (r"ré+sum[éè]\)", {}),
        ("한글$", {}),
    ]:
        found = repo.ok("grep", pattern=unicodedata.normalize(form, pattern), **arguments)
        assert [line[:3] for line in found.split("\n")] == ["NFC", "NFD"], pattern
    assert repo.ok("grep", pattern=unicodedata.normalize(form, "sum(?!é)")) == "No matches found"


def test_a_huge_line_hides_no_match(scene):
    repo = scene({"a": "x" * 20_000_000 + "needle\nneedle\n", "b": "needle\n"})
    for arguments in ({}, {"revision": "HEAD"}, {"encoding": "cp1252"}):
        assert repo.ok("grep", pattern="needle", **arguments) == f"a:1:{'x' * 500} [line cut]\na:2:needle\nb:1:needle"
