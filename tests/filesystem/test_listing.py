"""The listing tools, through the installed command."""

import json
import os
import re
import subprocess
import time

import pytest

from wire import Wire, script

SMALL = 2000


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    return tmp_path_factory.mktemp("listing").resolve()


@pytest.fixture(scope="module")
def server(top):
    with Wire(script("safemcp-filesystem"), top, "--deny", "*.secret", env={**os.environ, "TZ": "UTC"}) as wire:
        yield wire


@pytest.fixture(scope="module")
def small(top):
    with Wire(script("safemcp-filesystem"), top, "--max-output", SMALL) as wire:
        yield wire


@pytest.fixture
def make(top, tmp_path):
    """Fills a new directory inside the allowed one. A name that ends in / is a directory."""

    def make(*names, **sized):
        here = top / tmp_path.name
        here.mkdir(exist_ok=True)
        for name, size in {**dict.fromkeys(names, 0), **sized}.items():
            (here / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("/"):
                (here / name).mkdir()
            else:
                (here / name).touch()
                os.truncate(here / name, size)
        return here

    return make


def paths(text):
    """A tree as a list of paths. A directory ends in /, and in /... if it was not entered."""
    found, stack = [], [("", node) for node in reversed(json.JSONDecoder().raw_decode(text)[0])]
    while stack:
        prefix, node = stack.pop()
        assert ("children" in node) == (node["type"] == "directory")
        path = prefix + node["name"] + ("/" if "children" in node else "")
        found.append(path + ("..." if node.get("truncated") else ""))
        stack += [(path, child) for child in reversed(node.get("children", []))]
    return found


def pages(server, tool, **arguments):
    offset = 0
    while offset is not None:
        text = server.ok(tool, offset=offset, **arguments)
        assert len(text.encode()) <= SMALL
        cut = re.search(r"\n\[Cut at .* offset=(\d+)\.\]", text)
        offset = cut and int(cut[1])
        yield text.replace(cut[0], "") if cut else text


def test_list_is_in_byte_order_with_dotfiles(server, make):
    here = make("b", "B/", ".x", "_y", "é")
    result = server.call("list_directory", path=str(here))
    text = "[FILE] .x\n[DIR] B\n[FILE] _y\n[FILE] b\n[FILE] é"
    assert (result["content"], result["structuredContent"]) == ([{"type": "text", "text": text}], {"content": text})
    assert server.ok("list_directory", path=f"{here}/B") == ""


def test_a_link_to_a_directory_is_listed_as_one_but_not_entered(server, make):
    here = make("real/file")
    (here / "link").symlink_to("real")
    assert server.ok("list_directory", path=str(here)) == "[DIR] link\n[DIR] real"
    assert "Total: 0 files, 2 directories" in server.ok("list_directory_with_sizes", path=str(here))
    assert paths(server.ok("directory_tree", path=str(here))) == ["link", "real/", "real/file"]


@pytest.mark.parametrize("name", ["two\n[FILE] lines", os.fsdecode(b"caf\xe9"), "back\\x0aslash", 'q"uote', "e\u0301"])
def test_every_listed_name_can_be_passed_back(server, make, name):
    here = make()
    (here / name).write_text("found")
    (row,) = server.ok("list_directory", path=str(here)).splitlines()
    listed = row.removeprefix("[FILE] ")
    assert server.ok("read_text_file", path=f"{here}/{listed}") == "found"
    assert server.ok("list_directory_with_sizes", path=str(here)).startswith(row + " ")
    assert paths(server.ok("directory_tree", path=str(here))) == [listed]
    assert server.ok("search_files", path=str(here), pattern="*") == f"{here}/{listed}"
    assert server.ok("search_content", path=str(here), pattern="found") == f"{here}/{listed}:1:found"


@pytest.mark.parametrize("tool", ["list_directory", "list_directory_with_sizes", "directory_tree"])
def test_errors(server, make, tool):
    here = make("file")
    assert server.error(tool, path=f"{here}/file") == f"ENOTDIR: not a directory, scandir '{here}/file'"
    assert server.error(tool, path=f"{here}/none").startswith("ENOENT: ")
    assert server.error(tool, path="..").startswith("Access denied - path outside allowed directories: ")
    assert "offset" in server.error(tool, path=".", offset=-1)


def test_sizes(server, make):
    here = make("dir/inner", a=1023, B=1152, c=5 << 30)
    assert server.ok("list_directory_with_sizes", path=str(here)).split("\n") == [
        f"[FILE] {'a':30}     1023 B",
        f"[FILE] {'B':30}    1.13 KB",
        f"[FILE] {'c':30}    5.00 GB",
        f"[DIR] {'dir':30} ",
        "",
        "Total: 3 files, 1 directories",
        "Combined size: 5.00 GB",
    ]
    assert server.ok("list_directory_with_sizes", path=str(make("empty/") / "empty")) == (
        "\nTotal: 0 files, 0 directories\nCombined size: 0 B"
    )


def test_directories_have_no_size_to_sort_by(server, make):
    here = make("dir/", big=9, one=1, same=1)
    rows = server.ok("list_directory_with_sizes", path=str(here), sortBy="size").split("\n")
    assert [row.split()[1] for row in rows[:4]] == ["big", "one", "same", "dir"]


def test_what_is_out_of_reach_leaks_nothing(server, make, tmp_path):
    here = make(**{".ssh/key": 777, "a.secret": 777, "plain": 5})
    (tmp_path / "outside").write_bytes(bytes(777))
    targets = [".ssh", ".ssh/key", "a.secret", tmp_path, tmp_path / "outside", tmp_path / "missing", "missing"]
    links = [f"link{number}" for number in range(len(targets))]
    for link, target in zip(links, targets, strict=True):
        (here / link).symlink_to(target)
    assert (here / "link1").stat().st_size == (here / "link4").stat().st_size == 777
    assert server.ok("list_directory", path=str(here)) == "\n".join(f"[FILE] {name}" for name in [*links, "plain"])
    rows = server.ok("list_directory_with_sizes", path=str(here)).split("\n")
    assert [row.split() for row in rows[: len(links)]] == [["[FILE]", link, "0", "B"] for link in links]
    assert rows[-2:] == ["Total: 8 files, 0 directories", "Combined size: 5 B"]
    assert paths(server.ok("directory_tree", path=str(here), gitignore=False)) == [*links, "plain"]
    for name in [".ssh", "a.secret", *links[:5]]:
        for tool in ("get_file_info", "list_directory", "directory_tree"):
            assert server.error(tool, path=f"{here}/{name}").startswith("Access denied")


@pytest.mark.slow
def test_long_lists_come_in_pages(server, small, make):
    here = str(make(*(f"é{number:04}" for number in range(400))))
    assert "\n".join(pages(small, "list_directory", path=here)) == server.ok("list_directory", path=here)
    rows, totals = server.ok("list_directory_with_sizes", path=here).split("\n\n")
    parts = [text.split("\n\n") for text in pages(small, "list_directory_with_sizes", path=here)]
    assert "\n".join(part[0] for part in parts) == rows
    assert {part[1] for part in parts} == {totals}
    listed = [path for text in pages(small, "directory_tree", path=here) for path in paths(text)]
    assert listed == sorted(os.listdir(here))


def test_tree_is_indented_json(server, make):
    here = make("a/b/c/d", "a/e/", "f")
    text = server.ok("directory_tree", path=str(here))
    assert paths(text) == ["a/", "a/b/", "a/b/c/", "a/b/c/d", "a/e/", "f"]
    assert text == json.dumps(json.loads(text), indent=2)
    assert server.ok("directory_tree", path=f"{here}/a/e") == "[]"
    text = server.ok("directory_tree", path=str(here), depth=2)
    assert paths(text) == ["a/", "a/b/...", "a/e/...", "f"]
    assert text == json.dumps(json.loads(text), indent=2)


def test_tree_excludes(server, make):
    here = make("a.md", "src/b.md", "src/cache/c", "cache/d")
    text = server.ok("directory_tree", path=str(here), excludePatterns=["cache", "*.md"])
    assert paths(text) == ["src/", "src/b.md"]


def test_tree_leaves_out_what_git_does(server, make):
    here = make(".git/logs/HEAD", "logs/today", "main.c")
    (here / ".gitignore").write_text("logs/\nHEAD\n")
    assert paths(server.ok("directory_tree", path=str(here))) == [".gitignore", "main.c"]
    everything = [".git/...", ".gitignore", "logs/", "logs/today", "main.c"]
    assert paths(server.ok("directory_tree", path=str(here), gitignore=False)) == everything
    assert paths(server.ok("directory_tree", path=f"{here}/.git")) == ["logs/", "logs/HEAD"]


@pytest.mark.slow
@pytest.mark.also_as_root
def test_an_unreadable_directory_does_not_fail_the_call(top, make):
    here = make("closed/inner", "open/file")
    (here / "open/file").write_text("text")
    # Root reads anything, unless it gives that power up.
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    (here / "closed").chmod(0)
    try:
        with Wire(*drop, script("safemcp-filesystem"), top) as server:
            assert paths(server.ok("directory_tree", path=str(here))) == ["closed/...", "open/", "open/file"]
            assert server.ok("search_files", path=str(here), pattern="*/*") == f"{here}/open/file"
            assert server.ok("search_content", path=str(here), pattern="text") == (
                f"{here}/open/file:1:text\n[Not searched: 1 unreadable files or directories.]"
            )
    finally:
        (here / "closed").chmod(0o700)


def test_a_tree_too_large_loses_depth_not_breadth(server, small, make):
    here = str(make(*(f"{a}/{b}/file{n}" for a in "abc" for b in "xy" for n in range(30))))
    text = small.ok("directory_tree", path=here)
    assert len(text.encode()) <= SMALL
    tree, notice = text.rsplit("\n", 1)
    assert tree == server.ok("directory_tree", path=here, depth=2)
    assert notice.startswith("[Cut to depth 2 ")
    assert paths(tree)[-1] == "c/y/..."


@pytest.mark.slow
def test_a_tree_of_2000_levels(server, make):
    here = make()
    (here / ".gitignore").write_text("*.o\n")
    fd = os.open(here, os.O_RDONLY)
    try:
        for _ in range(2000):
            os.mkdir("dir", dir_fd=fd)
            parent, fd = fd, os.open("dir", os.O_RDONLY, dir_fd=fd)
            os.close(parent)
        for name, text in [("leaf", "deep"), ("leaf.o", "deep"), ("leaf.tmp", "deep"), (".gitignore", "*.tmp")]:
            with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=fd), "w") as file:
                file.write(text)
        leaf = f"{here}{'/dir' * 2000}/leaf"
        assert server.ok("search_files", path=str(here), pattern="**/leaf") == leaf
        assert server.ok("search_content", path=str(here), pattern="deep") == f"{leaf}:1:deep"
        text = server.ok("directory_tree", path=str(here))
        assert len(text) <= 1 << 20
        assert text.count('"name": "dir"') == int(re.search(r"\[Cut to depth (\d+)", text)[1]) > 200
    finally:
        os.close(fd)
        subprocess.run(["rm", "-rf", here], check=True)  # shutil.rmtree recurses


def test_file_info(server, make):
    here = make(file=12)
    (here / "file").chmod(0o2640)
    os.utime(here / "file", (0, 1_700_000_000))
    (here / "link").symlink_to("file")
    lines = server.ok("get_file_info", path=f"{here}/link").split("\n")
    assert re.fullmatch(rf"created: (unknown|\w{{3}} \w{{3}} \d\d {time.gmtime().tm_year} .*)", lines.pop(1))
    assert lines == [
        "size: 12",
        "modified: Tue Nov 14 2023 22:13:20 GMT+0000 (Coordinated Universal Time)",
        "accessed: Thu Jan 01 1970 00:00:00 GMT+0000 (Coordinated Universal Time)",
        "isDirectory: false",
        "isFile: true",
        "permissions: 640",
    ]
    assert "isDirectory: true\nisFile: false" in server.ok("get_file_info", path=str(here))
    os.mkfifo(here / "pipe")
    assert "isDirectory: false\nisFile: false" in server.ok("get_file_info", path=f"{here}/pipe")


def test_allowed_directories_need_no_arguments(server, top):
    result = server.request("tools/call", {"name": "list_allowed_directories"})["result"]
    assert result["structuredContent"] == {"content": f"Allowed directories:\n{top}"}
