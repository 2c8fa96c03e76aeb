"""The search tools, through the installed command. Git and grep are the judges of what they have in common."""

import os
import random
import re
import subprocess
import time
import unicodedata
from pathlib import Path

import pytest

from wire import Wire, script

NOTHING = "No matches found"
BLOCK = 64 * 1024
SLOW = "[ab]*a" + "[ab]{1000}" * 9 + "c"


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    outside = tmp_path_factory.mktemp("searching").resolve()
    (outside / ".gitignore").write_text("*\n")  # beyond the allowed directory, so it must count for nothing
    (outside / "top").mkdir()
    return outside / "top"


@pytest.fixture(scope="module")
def server(top):
    with Wire(script("safemcp-filesystem"), top, "--deny", "*.secret") as wire:
        yield wire


class Place:
    """A test's own directory. Answers come back as lines, with its path taken off."""

    def __init__(self, server, path):
        self.server, self.path = server, path
        path.mkdir()

    def write(self, files):
        for name, data in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data if isinstance(data, bytes) else data.encode())

    def ask(self, tool, pattern, below="", **arguments):
        text = self.server.call(tool, path=str(self.path / below), pattern=pattern, **arguments)["structuredContent"][
            "content"
        ]
        return [] if text == NOTHING else text.replace(f"{self.path}/", "").split("\n")

    def find(self, pattern, **arguments):
        return self.ask("search_files", pattern, **arguments)

    def grep(self, pattern, **arguments):
        return self.ask("search_content", pattern, **arguments)

    def run(self, *command):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}
        return subprocess.run(command, cwd=self.path, env=env, capture_output=True, text=True).stdout


@pytest.fixture
def here(server, top, tmp_path):
    return Place(server, top / tmp_path.name)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("**", ".dot.ts a.ts b.js src src/[id] src/[id]/p.ts src/c.ts src.ts"),
        ("*.ts", ".dot.ts a.ts src.ts"),
        ("**/*.ts", ".dot.ts a.ts src/[id]/p.ts src/c.ts src.ts"),
        ("src/**", "src/[id] src/[id]/p.ts src/c.ts"),
        ("?.[a-k]s", "b.js"),
        ("{a,src/c}.ts", "a.ts src/c.ts"),
        ("@(a|b).*", "a.ts b.js"),
        ("!**/*.ts", "b.js src src/[id]"),
        (r"src/\[id\]/*", "src/[id]/p.ts"),
        ("*.TS", ""),
        ("c.ts", ""),
    ],
)
def test_globs(here, pattern, expected):
    here.write([".dot.ts", "a.ts", "b.js", "src/[id]/p.ts", "src/c.ts", "src.ts"])
    assert here.find(pattern) == expected.split()


def test_paths_are_real_and_links_are_not_entered(here, tmp_path):
    here.write({"real/file": "word", ".ssh/key": "word", "a.secret": "word"})
    (tmp_path / "outside").write_text("word")
    links = {"link": "real", "out": tmp_path, "file": tmp_path / "outside", "key": ".ssh/key", "dangling": "none"}
    for name, target in links.items():
        (here.path / name).symlink_to(target)
    os.mkfifo(here.path / "pipe")
    assert (here.path / "file").read_text() == (here.path / "key").read_text() == "word"
    assert here.find("**") == ["link", "pipe", "real", "real/file"]
    assert here.find("*", below="link") == ["real/file"]
    assert here.grep("word", gitignore=False) == ["real/file:1:word"]
    for name in ("out", "file", "key", ".ssh", "a.secret", "pipe"):
        assert here.server.error("search_content", path=f"{here.path}/{name}", pattern="w").startswith("Access denied")


def test_excludes_prune_and_a_plain_name_applies_at_any_depth(here):
    here.write(dict.fromkeys(["tests/a", "src/tests/b", "src/c.md", "d.md"], "word"))
    assert here.find("**", excludePatterns=["tests", "*.md"]) == ["src", "src/c.md"]
    assert here.grep("word", excludePatterns=["tests", "*.md"]) == ["src/c.md:1:word"]
    assert here.find("**", depth=1) == ["d.md", "src", "tests"]


def test_git_directory_is_entered_only_on_request(here):
    here.write({".git/refs/main": "word", ".gitignore": "built", "built": "word"})
    assert here.find("**") == [".git", ".gitignore", "built"]
    assert here.find("**", gitignore=True) == [".gitignore"]
    assert here.grep("word") == []
    assert here.grep("word", gitignore=False) == ["built:1:word"]
    assert here.find("**", below=".git") == [".git/refs", ".git/refs/main"]
    assert here.grep("word", below=".git/refs") == [".git/refs/main:1:word"]


RULES = [
    *("*", "*/", "**", "a", "a/", "/a", "a/*", "a/**", "a/**/", "**/b", "a/b", "a/**/x.o", "*.o", "/*.o", "b/*.o"),
    *("x.?", "[a-b]", "[!a]", "é", "-x", r"\#c", "#c", "s p", "a  ", "t\\ ", "[", "a\\", "*/*/", "[[:digit:]]", "/"),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_gitignore_agrees_with_git(here, seed):
    choose = random.Random(seed)
    directories = ["", "a/", "a/a/", "a/b/", "b/", "b/a/", "b/a/b/"]
    here.write([top + name for top in directories for name in ("x.o", "x.c", "é", "#c", "s p", "t ", "7")])
    here.write(["-x", "a/-x", "b/b"])
    here.run("git", "init", "-q")
    for _ in range(40):
        rules = {
            f"{top}.gitignore": choose.choice(["", "\ufeff"])
            + "".join(
                choose.choice(["", "", "!"]) + rule + choose.choice(["\n", "\r\n"])
                for rule in choose.sample(RULES, choose.randint(0, 4))
            )
            for top in ("", "a/", "b/a/")
        }
        here.write(rules)
        kept = sorted(here.run("git", "ls-files", "-oz", "--exclude-standard").split("\0")[:-1])
        found = here.find("**", gitignore=True)
        assert sorted(path for path in found if (here.path / path).is_file()) == kept, rules
        if "b/a" in found:
            below = here.find("**", gitignore=True, below="b/a")
            assert below == [path for path in found if path.startswith("b/a/")], rules


def test_gitignore_stops_at_a_repository_and_yields_to_the_path_argument(here):
    here.write({".gitignore": "*.o\nvendor\n".encode("utf-16"), "a.o": "word", "vendor/b": "word"})
    here.write({"inner/.git": "gitdir: elsewhere", "inner/sub/c.o": "word"})
    assert here.grep("word") == here.grep("word", below="inner/sub") == ["inner/sub/c.o:1:word"]
    assert here.grep("word", below="vendor") == ["vendor/b:1:word"]
    assert here.grep("word", below="a.o") == ["a.o:1:word"]


def test_odd_gitignore_files(here):
    here.write({"rules": "*", "link/a": "word", "pipe/a": "word", "huge/.gitignore": "x\n" * 200_000})
    (here.path / "link/.gitignore").symlink_to("../rules")
    os.mkfifo(here.path / "pipe/.gitignore")
    assert here.grep("word", excludePatterns=["huge"]) == ["link/a:1:word", "pipe/a:1:word"]
    here.write({f"nested/{'d/' * level}.gitignore": "x" for level in range(33)})
    for name in ("huge", "nested"):
        assert "gitignore=false" in here.server.error("search_content", path=f"{here.path}/{name}", pattern="word")


def test_patterns_that_would_stall_a_backtracking_matcher(here):
    name, glob = "a" * 200, "*a" * 30 + "*[b]"
    here.write({name: "a" * 100_000, ".gitignore": glob})
    assert here.find(glob) == []
    assert here.find("a*", excludePatterns=[glob], gitignore=True) == [name]
    assert here.grep("(a+)+b") == here.grep("(a|aa)*c$") == []


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"pattern": "f("}, "literal=true"),
        ({"pattern": r"(a)\1"}, "backreferences"),
        ({"pattern": ""}, "1 to 4096"),
        ({"pattern": "a" * 5000}, "1 to 4096"),
        ({"pattern": "a\nb", "literal": True}, "one by one"),
        ({"pattern": r"a\C*"}, "one by one"),
        ({"pattern": r"\pL{100}"}, "too complex"),
        ({"pattern": "a", "include": ["{a,b}" * 30]}, "glob"),
        ({"pattern": "a", "excludePatterns": ["a"] * 101}, "excludePatterns"),
        ({"pattern": "a", "context": 51}, "context"),
        ({"pattern": "a", "path": "missing"}, "ENOENT"),
    ],
)
def test_bad_searches_say_why(here, arguments, advice):
    assert advice in here.server.error("search_content", **{"path": str(here.path), **arguments})


def test_options(here):
    here.write({"a.py": "f(x)\nÉcole\nfx\n", "sub/b.py": "f(x)", "sub/c.md": "f(x)", "empty": ""})
    assert here.grep("f(x)") == ["a.py:3:fx"]
    assert here.grep("f(x)", literal=True, include=["*.py"]) == ["a.py:1:f(x)", "sub/b.py:1:f(x)"]
    assert here.grep("f", include=["sub/*.py", "*.md"]) == ["sub/b.py:1:f(x)", "sub/c.md:1:f(x)"]
    assert here.grep("f", include=["!*.py"]) == ["sub/c.md:1:f(x)"]
    assert here.grep("école") == here.grep(r"\)\s+É") == here.grep("^$") == []
    assert here.grep("école", ignoreCase=True) == ["a.py:2:École"]


@pytest.mark.parametrize("context", [0, 1, 3])
@pytest.mark.parametrize("pattern", ["needle", "^$", "^needle|x{99}$"])
def test_output_agrees_with_grep(here, pattern, context):
    choose = random.Random(context)
    kinds = {"needle": 1, "a needle, a needle": 1, "": 1, "x" * 99: 1, "hay " * 30: 40}
    lines = {"a": 5000, "b": 30, "c": 2000}  # some span several blocks
    here.write({name: "\n".join(choose.choices([*kinds], [*kinds.values()], k=n)) for name, n in lines.items()})
    expected = here.run("grep", "-nE", *([f"-C{context}"] if context else []), pattern, *lines).splitlines()
    assert len(expected) > 100
    assert here.grep(pattern, context=context, limit=10_000) == expected


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("filler", [0, 30_000])
def test_encodings_and_line_endings(here, codec, filler):
    here.write({"file": ("first\r\n" + "plain\r\n" * filler + "un café crème\r\nlast").encode(codec)})
    assert here.grep("^first$|café.*e$|^last$") == [
        "file:1:first",
        f"file:{filler + 2}:un café crème",
        f"file:{filler + 3}:last",
    ]


def test_lines_are_numbered_as_a_read_numbers_them(here):
    here.write({"cr": "a\rword\rb\r", "lf": "a\rb\nword\n"})
    assert here.grep("^word$") == ["cr:2:word", "lf:2:word"]


def test_characters_and_line_ends_that_straddle_blocks(here):
    here.write({"crlf": "x\n" * (BLOCK // 2 - 2) + "end\r\n", "utf8": "x\n" * (BLOCK // 2 - 1) + "néend\n"})
    assert here.grep("^(né)?end$") == [f"crlf:{BLOCK // 2 - 1}:end", f"utf8:{BLOCK // 2}:néend"]


def test_binaries_are_skipped(here):
    here.write({"binary": b"\x7fELF\0\0\0\1word\0" * 9, "text": "word"})
    assert here.grep("word") == ["text:1:word"]
    assert "binary file" in here.server.error("search_content", path=f"{here.path}/binary", pattern="word")


@pytest.mark.parametrize("at", [1000, 5 * BLOCK - 503, 5 * BLOCK - 3, 8 * BLOCK - 3, 999_000])
def test_a_long_line_is_searched_throughout_and_shortened(here, at):
    here.write({"file": "<" + "x" * at + "needle" + "x" * (1_000_000 - at) + ">\r\nnext\n"})
    assert here.grep("needle", context=1) == [f"file:1:…{'x' * 100}needle{'x' * 394}…", "file-2-next"]
    assert here.grep("next", context=1) == [f"file-1-<{'x' * 499}…", "file:2:next"]
    assert here.grep(">$") == [f"file:1:…{'x' * 499}>"]
    assert here.grep(r"^x|x$|\bx+\b") == []


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(here, top):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    here.write({"huge": "text\n" * 20_000})
    with open(here.path / "huge", "r+b") as file:
        file.seek(300 << 20)  # a hole, and so one line of 300 MiB
        file.write(b"\nneedle\n")
    with Wire(script("safemcp-filesystem"), top) as server:
        before = peak()
        assert server.ok("search_content", path=str(here.path), pattern="needle") == f"{here.path}/huge:20002:needle"
        assert peak() - before < 30 * 1024


def test_a_cancelled_search_stops(here):
    def reading():
        counters = Path(f"/proc/{here.server.process.pid}/io").read_text()
        return int(counters.split()[1])

    here.write({"endless": "text\n" * 20_000})
    os.truncate(here.path / "endless", 1 << 40)
    start = reading()
    id = here.server.start("search_content", path=str(here.path), pattern="needle")
    while reading() < start + (10 << 20):
        here.server.request("ping")
    here.server.notify("notifications/cancelled", {"requestId": id})
    for _ in range(200):
        start = reading()
        for _ in range(10):
            here.server.request("ping")
        if reading() - start < BLOCK:
            break
    else:
        pytest.fail("the file is still being read")


def test_a_slow_pattern_on_one_huge_line_stops_when_cancelled(here):
    def ticks():
        fields = Path(f"/proc/{here.server.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    here.write({"line": bytes(random.Random(0).choices(b"ab", k=1 << 20))})
    start = ticks()
    id = here.server.start("search_content", path=str(here.path), pattern=SLOW)
    while ticks() < start + 20:
        time.sleep(0.02)
    here.server.notify("notifications/cancelled", {"requestId": id})
    here.server.request("ping")
    cancelled, latest = ticks(), None
    while latest != (latest := ticks()):
        time.sleep(0.3)
    assert latest - cancelled < 2 * os.sysconf("SC_CLK_TCK")  # processor time, which a busy machine does not add to


@pytest.mark.slow
def test_a_large_pattern_says_where_it_searched_in_pieces(here):
    here.write({"line": "x" * 20_000 + "a" * 9001 + "c" + "x" * 20_000})
    found, note = here.server.call("search_content", path=str(here.path), pattern=SLOW)["content"]
    assert found["text"].startswith(f"{here.path}/line:1:")
    assert "searched in pieces" in note["text"]


@pytest.mark.parametrize("stored", ["NFC", "NFD"])
@pytest.mark.parametrize("typed", ["NFC", "NFD"])
def test_accents_match_however_they_are_spelled(here, stored, typed):
    name, line = (unicodedata.normalize(stored, text) for text in ("résumé/한글.txt", "Mon résumé"))
    long = line * 40_000 + unicodedata.normalize(stored, " naïve ") + line * 9000
    here.write({name: f"first\n{line}\nlast\n", "long": long})

    def spell(text):
        return unicodedata.normalize(typed, text)

    for glob in ("résumé/*", "r?sum?/??.txt", "r[éè]sum*/*", "**/한*"):
        assert here.find(spell(glob)) == [name]
    assert here.find("**", excludePatterns=[spell("résumé")]) == ["long"]
    for pattern in ("résumé$", "r[éè]sum.$", r"^Mon \pL{6}$"):
        assert here.grep(spell(pattern), include=[spell("한글.*")]) == [f"{name}:2:{line}"]
    assert here.grep(spell("RÉSUMÉ"), below=spell("résumé"), literal=True, ignoreCase=True) == [f"{name}:2:{line}"]
    [found] = here.grep(spell("naïve"))
    assert unicodedata.normalize(stored, "naïve") in found


@pytest.mark.slow
def test_pages_add_up_to_the_whole(here, top):
    def joined(server, tool, **arguments):
        pages, offset = [], 0
        while cut := re.search(
            r"\n\[Cut at .* offset=(\d+)\.\]$", text := server.ok(tool, path=str(here.path), offset=offset, **arguments)
        ):
            assert len(text.encode()) <= 3000
            pages.append(text[: cut.start()])
            offset = int(cut[1])
        assert pages
        return "\n".join([*pages, text]).replace(f"{here.path}/", "").split("\n")

    here.write({f"é{number:03}": "a\nword\nb\nword\nword\nc\nd\n" for number in range(70)})
    whole = here.grep("word", context=1, limit=210)
    assert here.grep("word")[200:] == ["[Cut at limit=200. For the rest, repeat the call with offset=200.]"]
    with Wire(script("safemcp-filesystem"), top, "--max-output", 3000) as small:
        assert joined(small, "search_files", pattern="*") == here.find("*")
        assert joined(small, "search_content", pattern="word", context=1) == whole
        assert joined(small, "search_content", pattern="word", context=1, limit=4) == whole
