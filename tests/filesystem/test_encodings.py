"""Files that are not UTF-8, through the real command."""

import encodings
import pkgutil
import subprocess
import sys

import pytest

from wire import Wire, script

SPANISH = "saludo=¡Hola!\npregunta=¿Desea guardar los cambios?\nclave=Contraseña\nanio=Año\n"
CHINESE = "// 初始化串口\nint port = 1;\n"
RUSSIAN = "Привет, это обычный текстовый файл для проверки кодировки.\n"
JAPANESE = "これは日本語のテキストファイルです。文字コードを確認します。\n"
GUESSED = [
    ("cp1252", SPANISH),
    ("gb18030", CHINESE),
    ("cp1251", RUSSIAN),
    ("cp932", JAPANESE),
    ("utf-16-le", SPANISH),
    ("utf-16-be", RUSSIAN),
]
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Wire(script("safemcp-filesystem"), tmp_path_factory.getbasetemp()) as wire:
        yield wire


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file.txt"


def ask(server, tool, path, *, fails=False, **arguments):
    """The text of a result, and then its notes."""
    where = {"paths": [str(path)]} if tool == "read_multiple_files" else {"path": str(path)}
    result = server.call(tool, **{**where, **arguments})
    texts = [block["text"] for block in result["content"]]
    assert bool(result.get("isError")) == fails, texts
    assert result.get("structuredContent") == (None if fails else {"content": texts[0]})
    return texts


def edit(old, new):
    return {"edits": [{"oldText": old, "newText": new}]}


def text_calls(text):
    return [
        ("read_text_file", {}),
        ("read_file", {"tail": 1}),
        ("read_multiple_files", {}),
        ("search_content", {"pattern": text[:4], "literal": True}),
        ("search_content", {"pattern": "absent"}),
        ("edit_file", {**edit(text, text * 2), "dryRun": True}),
        ("edit_file", edit(text, text * 2)),
        ("write_file", {"content": text, "append": True}),
    ]


@pytest.mark.parametrize(("codec", "text"), GUESSED)
def test_every_result_that_rests_on_a_guess_names_it(server, file, codec, text):
    file.write_bytes(text.encode(codec))
    assert ask(server, "read_text_file", file)[0] == text
    found, note = ask(server, "search_content", file.parent, pattern=text[3:8], literal=True)
    assert found == f"{file}:1:{text.splitlines()[0]}"
    assert f"{codec} for {file}" in note
    failing = [("edit_file", edit("absent", "")), ("read_text_file", {"offset": 99})]
    for call in [*failing, *text_calls(text)]:
        _, note = ask(server, call[0], file, fails=call in failing, **call[1])
        assert f"guessed to be {codec}" in note
        assert "encoding argument" in note
    assert file.read_bytes() == (text * 3).encode(codec)


@pytest.mark.parametrize(
    ("codec", "bom", "named"),
    [
        ("utf-8", "", None),
        *((codec, "\ufeff", None) for codec in MARKED),
        ("cp850", "", "IBM850"),
        ("mac-roman", "", "macintosh"),
    ],
)
def test_what_is_known_needs_no_note(server, file, codec, bom, named):
    file.write_bytes((bom + SPANISH).encode(codec))
    more = {"encoding": named} if named else {}
    assert ask(server, "read_text_file", file, **more) == [bom + SPANISH]
    assert ask(server, "search_content", file, pattern="Contraseña", **more) == [f"{file}:3:clave=Contraseña"]
    for tool, arguments in text_calls(SPANISH):
        assert len(ask(server, tool, file, **arguments, **more)) == 1
    assert file.read_bytes() == (bom + SPANISH * 3).encode(codec)


def test_new_text_follows_the_guess(server, file):
    file.write_bytes(CHINESE.encode("gbk"))
    ask(server, "edit_file", file, **edit("= 1;", "= 1; // 端口"))
    assert file.read_bytes() == CHINESE.replace("= 1;", "= 1; // 端口").encode("gbk")


def test_text_that_the_encoding_cannot_hold_is_refused(server, file):
    file.write_bytes(SPANISH.encode("cp1252"))
    for tool, arguments in (("edit_file", edit("Hola", "日")), ("write_file", {"content": "日", "append": True})):
        error, note = ask(server, tool, file, fails=True, **arguments)
        assert "cp1252, which cannot hold '日'" in error
        assert "guessed" in note
    assert "cannot hold" in ask(server, "write_file", file, fails=True, content="日", encoding="cp1252")[0]
    ask(server, "edit_file", file, **edit("An\u0303o", "Nin\u0303o"))
    assert file.read_bytes() == SPANISH.replace("Año", "Niño").encode("cp1252")


@pytest.mark.slow
@pytest.mark.parametrize("lines", [20_000, 1_000_000])
def test_an_encoding_that_shows_late(server, file, lines):
    filler = "ascii\n" * lines
    file.write_bytes((filler + RUSSIAN + filler).encode("cp1251"))
    assert ask(server, "read_text_file", file, head=1) == ["ascii"]
    for tool, arguments in (
        ("read_text_file", {"offset": lines + 1, "limit": 1}),
        ("search_content", {"pattern": "Привет"}),
        ("edit_file", {**edit("Привет", "Пока"), "dryRun": True}),
    ):
        text, note = ask(server, tool, file, **arguments)
        assert RUSSIAN.strip() in text
        assert "cp1251" in note
    assert "cp1251" in ask(server, "write_file", file, content="Пока", append=True)[1]
    assert file.read_bytes().endswith("Пока".encode("cp1251"))
    assert "cp1251" in ask(server, "write_file", file, content="")[1]


@pytest.mark.parametrize(
    ("codec", "bom"), [("cp1252", ""), ("utf-16-be", ""), *((codec, "\ufeff") for codec in MARKED[1:])]
)
def test_overwriting_says_that_the_file_became_utf8_and_how_to_undo_that(server, file, codec, bom):
    file.write_bytes(original := (bom + SPANISH).encode(codec))
    text = ask(server, "read_text_file", file)[0]
    reply, note = ask(server, "write_file", file, content=text)
    assert reply == f"Successfully wrote to {file}"
    assert "now UTF-8" in note
    assert f'encoding="{codec}"' in note
    assert file.read_bytes() == text.encode()
    assert ask(server, "write_file", file, content=text, encoding=codec) == [reply]
    assert file.read_bytes() == original


@pytest.mark.parametrize("typed_bom", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("codec", "named"),
    [("utf-8", "utf-8-sig"), ("utf-16-be", "UTF-16"), ("utf-16-le", "utf-16le"), ("utf-32-be", "utf-32")],
)
def test_a_named_encoding_keeps_the_bom_and_byte_order(server, file, codec, named, typed_bom):
    file.write_bytes("\ufeffold".encode(codec))
    ask(server, "write_file", file, content=typed_bom + "né", encoding=named)
    ask(server, "write_file", file, content="e", encoding=named, append=True)
    assert file.read_bytes() == "\ufeffnée".encode(codec)


def test_a_new_file_gets_one_bom_and_a_lost_one_is_reported(server, file):
    for _ in range(2):
        ask(server, "write_file", file, content="a", encoding="utf-16", append=True)
    assert file.read_bytes() == "\ufeffaa".encode("utf-16-le")
    ask(server, "write_file", file, content="a", encoding="utf-8-sig")
    assert "utf-8-sig" in ask(server, "write_file", file, content="a")[1]
    assert file.read_bytes() == b"a"


def test_utf16_without_a_bom_keeps_its_byte_order(server, file):
    file.write_bytes(SPANISH.encode("utf-16-be"))
    assert "utf-16-be" in ask(server, "write_file", file, content="más", encoding="utf-16", append=True)[1]
    assert file.read_bytes() == (SPANISH + "más").encode("utf-16-be")


def test_a_name_that_contradicts_the_bom_is_refused(server, file):
    file.write_bytes(original := "\ufeffa\n".encode("utf-16-le"))
    assert (
        "BOM of utf-16-le" in ask(server, "write_file", file, fails=True, content="b", append=True, encoding="gbk")[0]
    )
    assert file.read_bytes() == original


def test_over_many_files_a_name_replaces_only_the_guesses(server, tmp_path):
    for name, data in {"a": "año".encode("cp850"), "b": "año".encode(), "c": b"\0\0\1a\xa4o\0"}.items():
        (tmp_path / name).write_bytes(data)
    a, b = tmp_path / "a", tmp_path / "b"
    assert ask(server, "search_content", tmp_path, pattern="año", encoding="cp850") == [f"{a}:1:año\n{b}:1:año"]
    both = ask(server, "read_multiple_files", a, paths=[str(a), str(b)], encoding="cp850")
    assert both == [f"{a}:\naño\n\n---\n{b}:\naño\n"]


def test_a_note_on_many_files_is_short_and_names_those_that_matched(server, tmp_path):
    for number in range(40):
        (tmp_path / f"{number:02}").write_bytes(f"{SPANISH}{number:02}".encode("cp1252"))
    _, note = ask(server, "search_content", tmp_path, pattern="39")
    assert f"cp1252 for {tmp_path}/39, " in note
    assert "and 30 more" in note


def test_bytes_that_do_not_fit_a_named_encoding_are_reported(server, file):
    file.write_bytes("é ü ".encode() + b"\xff.")
    text, note = ask(server, "read_text_file", file, encoding="utf-8")
    assert text == "é ü \ufffd."
    assert "not valid utf-8" in note


def test_a_character_with_two_codes_keeps_the_one_it_has(server, file):
    windows = b"\xfb\xfc"  # Python writes this character as EE E0
    file.write_bytes(JAPANESE.encode("cp932") + windows + b" old\n")
    ask(server, "edit_file", file, **edit("old", "new"))
    assert file.read_bytes() == JAPANESE.encode("cp932") + windows + b" new\n"


@pytest.mark.parametrize(
    "name", ["klingon", "base64", "zlib", "rot13", "punycode", "unicode_escape", "undefined", "a\0", "../os"]
)
def test_a_bad_name_is_refused(server, file, name):
    file.write_text("text")
    for tool, arguments in [*text_calls("text"), ("write_file", {"content": "lost"})]:
        assert ask(server, tool, file, fails=True, **arguments, encoding=name)[0].startswith("Unknown text encoding")
    assert file.read_text() == "text"


@pytest.mark.slow
def test_every_codec_works_or_is_refused(server, file):
    for name in (module.name for module in pkgutil.iter_modules(encodings.__path__)):
        file.unlink(missing_ok=True)
        result = server.call("write_file", path=str(file), content="one\ntwo\n", encoding=name)
        if result.get("isError"):
            assert result["content"][0]["text"].startswith("Unknown text encoding"), name
            continue
        ask(server, "edit_file", file, **edit("two", "three"), encoding=name)
        assert file.read_bytes().decode(name) == "one\nthree\n"
        assert ask(server, "read_text_file", file, tail=1, encoding=name) == ["three"]
        assert ask(server, "search_content", file, pattern="^t", encoding=name) == [f"{file}:2:three"]


@pytest.mark.slow
def test_starting_does_not_wait_for_chardet(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "safemcp_filesystem", tmp_path]
    imported = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    assert "re2" in imported
    assert "chardet" not in imported


def test_a_note_spells_a_name_so_that_it_can_be_passed_back(server, tmp_path):
    (tmp_path / "a\udcf1o").write_bytes(SPANISH.encode("cp1252"))
    path = f"{tmp_path}/a\\xf1o"
    assert f"for {path}." in ask(server, "read_multiple_files", path)[1]
    assert f"for {path}." in ask(server, "search_content", tmp_path, pattern="Hola")[1]
