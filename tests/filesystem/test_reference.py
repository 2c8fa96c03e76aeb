"""The same ordinary calls, made to the reference server and to ours, on twin trees."""

import json
import os
import re
import shutil
import stat

import pytest

import peers
from wire import Wire, script

pytestmark = pytest.mark.peers

FILES = {
    "README.md": b"# Title\n\nSome text.\n",
    ".hidden": b"dot\n",
    "B.txt": b"x" * 1152,
    "_z.txt": b"y" * 3_000_000,
    "a.txt": b"1\n2\n3\n4\n5",
    "a10.txt": b"",
    "a2.txt": b"two",
    "a-b.txt": b"dash",
    "crlf.txt": b"\xef\xbb\xbfone\r\ntwo\r\n",
    "caf\u00e9 \U0001f600.txt": "na\u00efve \u65e5\u672c\u8a9e\n".encode(),
    "media/dot.PNG": b"\x89PNG\r\n\x1a\n\0\0",
    "media/beep.mp3": b"ID3\0\1",
    "media/data.bin": bytes(range(256)),
    "src/main.ts": b"".join(b"line %d\n" % n for n in range(1, 31)),
    "src/fence.md": b"```\ncode\n```\n",
    "src/util/text.ts": b"def f():\n    return 1\n",
    "src/util/text.js": b"",
    "src/app/[id]/page.ts": b"",
    "src/node_modules/left/index.js": b"",
    "top.ts": b"",
}


def edit(path, *pairs, **options):
    return "edit_file", {"path": path, "edits": [{"oldText": old, "newText": new} for old, new in pairs], **options}


GLOBS = [
    *("*", "**", "*.ts", "**/*.ts", "src/**", "src/*", "*/*/*.ts", "**/util", "?.txt", "[a-c]*", "[!a-c]*", ".*"),
    *("**/*.{ts,js}", "**/@(main|text).ts", "!**/*.ts", r"src/app/\[id\]/*", "src/app/[id]/*", "main"),
    *("src/util/", "", "#*", "**/*.TS", "/src/*", "{src/util,media}/*"),
]
CALLS = [
    *((tool, {"path": "a.txt"}) for tool in ("read_file", "read_text_file")),
    *(("read_text_file", {"path": name}) for name in ("crlf.txt", "a10.txt", "link.txt", "caf\u00e9 \U0001f600.txt")),
    *(("read_text_file", {"path": "a.txt", end: count}) for end in ("head", "tail") for count in (0, 2, 99)),
    ("read_text_file", {"path": "a.txt", "head": 1, "tail": 1}),
    ("read_text_file", {"path": "missing.txt"}),
    ("read_text_file", {"path": "../outside.txt"}),
    ("read_text_file", {"path": "C:\\x"}),
    ("read_text_file", {"path": "src/../src//util/./text.ts"}),
    *(("read_media_file", {"path": f"media/{name}"}) for name in ("dot.PNG", "beep.mp3", "data.bin")),
    ("read_multiple_files", {"paths": ["README.md", "missing.txt", "a.txt"]}),
    ("write_file", {"path": "new.txt", "content": "h\u00e9llo\r\n"}),
    ("write_file", {"path": "link.txt", "content": "through the link"}),
    edit("src/main.ts", ("line 3\n", "three\n"), ("line 25", "$& $1")),
    edit("src/main.ts", ("line 10\nline 11\n", ""), dryRun=True),
    edit("src/fence.md", ("code", "more")),
    edit("a.txt", ("5", "five")),
    edit("README.md"),
    ("create_directory", {"path": "x/y/z"}),
    ("create_directory", {"path": "src"}),
    ("move_file", {"source": "a2.txt", "destination": "src/moved.txt"}),
    ("move_file", {"source": "media", "destination": "src/media"}),
    ("move_file", {"source": "a2.txt", "destination": "src"}),
    *(
        (tool, {"path": path})
        for tool in ("list_directory", "list_directory_with_sizes", "directory_tree")
        for path in (".", "src", "empty", "a.txt", "missing", "..")
    ),
    ("list_directory_with_sizes", {"path": "media", "sortBy": "size"}),
    *(
        ("directory_tree", {"path": ".", "excludePatterns": patterns})
        for patterns in (["node_modules"], ["*.md"], ["**/*.ts", "media"], ["util/text.js"], ["src/**"], ["util/"])
    ),
    *(("search_files", {"path": ".", "pattern": pattern}) for pattern in GLOBS),
    ("search_files", {"path": "src", "pattern": "**/*.js", "excludePatterns": ["**/node_modules"]}),
    ("search_files", {"path": ".", "pattern": "**", "excludePatterns": ["src", "*.txt"]}),
    *(("get_file_info", {"path": path}) for path in ("a.txt", "link.txt", "empty", "missing")),
    ("list_allowed_directories", {}),
]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """(server, its directory) for the reference, then for ours."""
    try:
        reference = peers.filesystem_reference()
    except peers.Unavailable as error:
        pytest.skip(str(error))
    left, right = (tmp_path_factory.mktemp("twin").resolve() / "tree" for _ in range(2))
    left.mkdir()
    right.mkdir()
    utc = {**os.environ, "TZ": "UTC", "LC_ALL": "C.UTF-8"}
    with (
        Wire(*reference, left, env=utc) as theirs,
        Wire(script("safemcp-filesystem"), right, env=utc) as ours,
    ):
        yield (theirs, left), (ours, right)


def plant(top):
    for old in top.iterdir():
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    for name, data in FILES.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(data)
    (top / "empty").mkdir()
    (top / "link.txt").symlink_to("a.txt")
    (top / "src/main.ts").chmod(0o755)
    for name in ("a.txt", "empty"):
        os.utime(top / name, (1_000_000_000, 1_700_000_000))


def snapshot(top):
    return {
        str(path.relative_to(top)): (stat.filemode(path.lstat().st_mode), path.is_file() and path.read_bytes())
        for path in top.rglob("*")
    }


def outcome(server, top, tool, arguments):
    plant(top)
    result = server.call(tool, **arguments)
    text = json.dumps([result["content"], result.get("structuredContent"), bool(result.get("isError"))])
    text = text.replace(str(top.parent), "/twin")
    text = re.sub(r"created: \w{3} \w{3} \d\d \d{4} [\d:]{8}", "created: just now", text)
    return json.loads(text), snapshot(top)


@pytest.mark.parametrize(("tool", "arguments"), CALLS, ids=lambda value: str(value)[:70])
def test_same_answer_and_same_files(twins, tool, arguments):
    theirs, ours = (outcome(server, top, tool, arguments) for server, top in twins)
    assert ours[0] == theirs[0]
    assert ours[1] == theirs[1]


def test_every_tool_is_compared(twins):
    assert {tool for tool, _ in CALLS} == set(twins[0][0].tools())


@pytest.mark.parametrize("name", sorted({tool for tool, _ in CALLS}))
def test_same_declaration(twins, name):
    theirs, ours = (server.tools()[name] for server, _ in twins)
    assert ours["annotations"] == theirs["annotations"]
    assert ours["title"] == theirs["title"]
    assert ours["outputSchema"]["required"] == theirs["outputSchema"]["required"]
    theirs, ours = theirs["inputSchema"], ours["inputSchema"]
    assert ours.get("required", []) == theirs.get("required", [])
    for argument, schema in theirs["properties"].items():
        for key in ("default", "enum", "minItems"):
            assert ours["properties"][argument].get(key) == schema.get(key), (argument, key)
