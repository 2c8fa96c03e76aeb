import base64
import os
import re
from pathlib import Path

import pytest

from wire import Wire, script

LIMIT = 4096


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Wire(script("safemcp-filesystem"), tmp_path_factory.getbasetemp(), "--max-output", LIMIT) as wire:
        yield wire


@pytest.fixture
def saved(tmp_path):
    def save(data, name="file.txt"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("tool", ["read_text_file", "read_file"])
def test_a_whole_read_is_the_raw_text(server, saved, tool):
    result = server.call(tool, path=saved("\ufeffé\r\nb\r\n".encode()))
    assert result["content"] == [{"type": "text", "text": "\ufeffé\r\nb\r\n"}]
    assert result["structuredContent"] == {"content": "\ufeffé\r\nb\r\n"}


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"head": 2}, "1\n2"),
        ({"head": 9, "tail": 0}, "1\n2\n3\n4\n5"),
        ({"tail": 1}, "5"),
        ({"tail": 2}, "4\n5"),
        ({"offset": 2, "limit": 2}, "2\n3"),
        ({"offset": 4, "lineNumbers": True}, "     4\t4\n     5\t5"),
    ],
)
def test_parts(server, saved, ending, arguments, text):
    assert server.ok("read_text_file", path=saved(b"1\n2\n3\n4\n5\n".replace(b"\n", ending)), **arguments) == text


@pytest.mark.parametrize("arguments", [{}, {"head": 1}, {"tail": 1}, {"offset": 1, "lineNumbers": True}])
def test_an_empty_file(server, saved, arguments):
    assert server.ok("read_text_file", path=saved(b""), **arguments) == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": 1, "tail": 1}, "Cannot specify both head and tail parameters simultaneously"),
        ({"head": 1, "offset": 2}, "Cannot combine"),
        ({"head": -1}, "head"),
        ({"tail": 1.5}, "tail"),
        ({"offset": 3}, "which has 2 lines"),
        ({"skipBytes": 10**30}, "past the end of the first line"),
    ],
)
def test_bad_arguments(server, saved, arguments, message):
    assert message in server.error("read_text_file", path=saved(b"1\n2\n"), **arguments)


def test_what_is_not_a_text_file(server, saved, tmp_path):
    assert "read_media_file" in server.error("read_text_file", path=saved(bytes(range(256))))
    assert server.error("read_text_file", path=str(tmp_path)).startswith("EISDIR: illegal operation on a directory")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("nothing")
    for tool in ("read_text_file", "read_media_file"):
        assert server.error(tool, path=str(tmp_path / "pipe")).startswith("Access denied")
        assert server.error(tool, path=str(tmp_path / "dangling")).startswith("ENOENT: no such file or directory, open")


def test_awkward_names(server, saved, tmp_path):
    saved(b"bytes", os.fsdecode(b"caf\xe9\n"))
    assert server.ok("read_text_file", path=f"{tmp_path}/caf\\xe9\\x0a") == "bytes"
    real = saved(b"", "Shot 9.41\u202fAM.png")
    for tool in ("read_text_file", "read_media_file"):
        assert f"Did you mean '{real}'?" in server.error(tool, path=real.replace("\u202f", " "))


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("arguments", [{}, {"tail": 5000}, {"offset": 1, "limit": 5000}])
def test_following_the_notes_fetches_everything(server, saved, codec, arguments):
    text = "".join(f"line é {n}\n\n\n" for n in range(900)) + "long é " * 2000 + "\nend"
    path, seen = saved(text.encode(codec)), ""
    arguments = {**arguments, "encoding": codec}
    while True:
        page = server.ok("read_text_file", path=path, **arguments)
        assert len(page.encode()) <= LIMIT
        if not (note := re.search(r"\n\[Cut (\w+) .* with (.*)\.\]\Z", page)):
            break
        seen += page[: note.start() + (note[1] == "after")]
        arguments = {
            name: int(value) if value.isdigit() else value for name, value in re.findall(r"(\w+)=([\w-]+)", note[2])
        }
    assert seen + page == text


@pytest.mark.slow
def test_a_huge_file_takes_little_memory(server, saved):
    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024

    path = saved(b"start\n" * 20_000)
    with open(path, "r+b") as file:
        file.seek(1 << 30)  # the hole is one line of a gigabyte
        file.write(b"\nnext to last\nlast\n")
    before = peak()
    assert server.ok("read_text_file", path=path, head=1) == "start"
    assert server.ok("read_text_file", path=path, tail=2) == "next to last\nlast"
    assert server.ok("read_text_file", path=path, offset=20_003) == "last"
    assert "tail=3, skipBytes=" in server.ok("read_text_file", path=path, tail=3)
    assert peak() - before < 32 << 20
    assert "32 MiB" in server.error("read_media_file", path=path)
    os.remove(path)


@pytest.mark.parametrize(
    ("name", "kind", "mime"), [("a.JPG", "image", "image/jpeg"), ("a.mp3", "audio", "audio/mpeg"), ("a b", None, None)]
)
def test_media(server, saved, name, kind, mime):
    data = bytes(range(256)) * 100
    path, encoded = saved(data, name), base64.b64encode(data).decode()
    block = {"type": kind, "data": encoded, "mimeType": mime}
    if not kind:
        resource = {"uri": Path(path).as_uri(), "mimeType": "application/octet-stream", "blob": encoded}
        block = {"type": "resource", "resource": resource}
    result = server.call("read_media_file", path=path)
    assert result["content"] == result["structuredContent"]["content"] == [block]


def test_several_files(server, saved):
    a = saved(b"A\n")
    missing = f"{a}x: Error - ENOENT: no such file or directory, open '{a}x'"
    assert server.ok("read_multiple_files", paths=[a, a + "x"]) == f"{a}:\nA\n\n\n---\n{missing}"
    assert server.ok("read_multiple_files", paths=[a + "x"]) == missing
    assert "paths" in server.error("read_multiple_files", paths=[])


def test_several_files_share_the_limit(server, saved):
    text = server.ok("read_multiple_files", paths=[saved(b"line\n" * 600)] * 4)
    assert len(text.encode()) <= LIMIT
    assert "read_text_file with offset=" in text
    assert "without the first 2 paths" in text
