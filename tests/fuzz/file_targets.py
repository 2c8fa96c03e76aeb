"""Fuzz targets for resolving paths, and for editing and reading text. See run.py."""

import errno
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from safemcp import AccessDenied, Policy, Root
from safemcp.core.linux.files import memfd_create

_MAX_CLIMB = 8
_FILES = ("top/f", "top/d/f", "top/d/e/f", "top/.ssh/f", "top/.git/f", "top2/f", "ro/f")
_LINKS = {"in": "d/e", "up": "..", "out": "../top2", "abs": "$/top/d", "r": "$/ro", "loop": "loop", "key": ".ssh/f"}
_LINKS |= {"d/back": "../f", "gone": "d/new", "g": ".git"}


def paths(scratch: Path):
    # So deep that no input climbs out of the scratch directory, even through a broken resolver.
    base = scratch.joinpath(*"p" * (_MAX_CLIMB + 1))
    top = base / "top"
    for name in _FILES:
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(name)
    for name, target in {**_LINKS, "x": "f"}.items():
        (top / name).symlink_to(target.replace("$", str(base)))
    roots = [Root(Policy(write=[top], read=[base / "ro"], without=without)) for without in ([], ["openat2"])]
    readable = re.compile(rf"{re.escape(str(base))}/(ro|top(?!/\.ssh(/|\Z)))(/.*)?", re.DOTALL)
    writable = re.compile(rf"{re.escape(str(top))}(?!/\.(ssh|git)(/|\Z))(/.*)?", re.DOTALL)

    def outcome(act: Callable[[], object]) -> object:
        try:
            result = act()
        except OSError as error:
            return error.code if isinstance(error, AccessDenied) else errno.errorcode[error.errno]
        return result.st_ino if isinstance(result, os.stat_result) else result

    def write_place(root: Root, path: str) -> Path:
        """Where a write would land. Making it would change the tree, and wait for the disk."""
        with root._file_place(path) as place:  # noqa: SLF001 - nothing public stops short of writing
            assert os.path.normpath(f"{os.readlink(f'/proc/self/fd/{place.directory}')}/{place.name}") == place.path
            return Path(place.path)

    def outcomes(root: Root, path: str) -> list[object]:
        acts = [lambda: root.stat(path), lambda: root.stat(path, follow_symlinks=False), lambda: root.read_bytes(path)]
        return list(map(outcome, [*acts, lambda: Path(root.resolve(path)), lambda: write_place(root, path)]))

    def check(*fields: bytes) -> None:
        if b"/".join(fields).count(b"..") > _MAX_CLIMB or b"\0" in fields[1]:
            return
        path, target = (os.fsdecode(bytes(base) + field if field[:1] == b"/" else field) for field in fields)
        (top / "x").unlink()
        os.symlink(target or "f", top / "x")
        descriptors = len(os.listdir("/proc/self/fd"))
        inode, own_inode, content, real, written = ours = outcomes(roots[0], path)
        assert ours == outcomes(roots[1], path), "the resolvers disagree"
        assert len(os.listdir("/proc/self/fd")) == descriptors
        if "\0" in path:
            assert set(ours) == {"outside"}
            return
        joined = os.path.join(top, path)
        expected, kernel = os.path.realpath(joined), outcome(lambda: os.stat(joined))
        for found, allowed in ((real, readable), (written, writable)):
            assert not isinstance(found, Path) or (str(found) == expected and allowed.fullmatch(expected))
        if isinstance(inode, int) or isinstance(content, bytes):
            assert readable.fullmatch(expected) and inode == os.stat(expected).st_ino
            # Unlike the kernel, we follow a link to "file/" as one to "file".
            assert inode == kernel or (kernel == "ENOTDIR" and target.endswith(("/", "/.")))
            assert content == outcome(Path(expected).read_bytes)
        elif isinstance(kernel, int) and readable.fullmatch(expected):
            # Only a detour through a place that is outside or hidden may cost a path that works.
            assert inode in ("outside", "symlink-outside", "hidden")
            assert re.search(r"\.\.|up|out|\.ssh", f"{path} {target}".replace(str(base), ""))
        if isinstance(own_inode, int):
            assert own_inode == outcome(lambda: os.lstat(joined))

    seeds = [("d/e/../f",), ("in/../back",), ("/top/abs/./f",), ("up/top/r/f",), ("out/f",), ("x/f", "../top2")]
    seeds += [("x", "/ro/f"), ("gone",), ("loop/..",), ("key",), ("g/f",), ("f/",), ("é//\0",)]
    names = {name for path in (*_FILES, *_LINKS, "x") for name in path.split("/")}
    return check, seeds, [*(name + "/" for name in sorted(names)), "../", "/..", "/.", "/"]


def edits(scratch: Path):
    from safemcp import ToolError
    from safemcp_filesystem.text.document import Document
    from safemcp_filesystem.text.encoding import identify_whole

    def check_edit(data: bytes, old: str, new: str, everywhere: bool) -> None:
        try:
            encoding = identify_whole(data)
            document = Document(data, encoding)
        except ToolError:
            return
        assert document.encode() == data
        codec, lossless = encoding.codec, encoding.lossless
        before = data.decode(codec, lossless)
        if before.encode(codec, lossless) != data:
            return  # it has a character under the second of two codes, which this model cannot write
        only_cr = "\r" in before and "\n" not in before
        ending = "\r\n|\r|\n" if only_cr else "\r\n|\n"
        flat, wanted, given = (re.sub(ending, "\n", text) for text in (before, old, new))
        # Equivalent spellings have a property test of their own. The model here compares characters.
        composed = all(unicodedata.is_normalized("NFC", text) for text in (flat, wanted, given))
        try:
            document.replace(old, new, everywhere=everywhere)
        except ToolError as error:
            assert document.encode() == data and str(error).encode()
            if composed and wanted and flat.find(wanted) == flat.rfind(wanted) >= 0:
                assert "cannot hold" in str(error), "one exact match must be taken"
            return
        result = document.encode()
        if not composed:
            return
        # Where each character of the flattened text starts in the file.
        starts = [found.start() for found in re.finditer(f"{ending}|.", before, re.DOTALL)] + [len(before)]
        if wanted in flat:
            assert everywhere or flat.find(wanted) == flat.rfind(wanted), "several matches must be refused"
            spans = [found.span() for found in re.finditer(re.escape(wanted), flat)]
            middle = "(?:\r\n|\r|\n)".join(map(re.escape, given.split("\n")))
        else:
            lines = wanted.removeprefix("\ufeff" * (flat[0] == "\ufeff")).removesuffix("\n").split("\n")
            loose = r"[^\S\n]*\n[^\S\n]*".join(re.escape(line.strip()) for line in lines)
            whole = rf"(?:^(?!\A\ufeff)|(?<=\A\ufeff))[^\S\n]*{loose}[^\S\n]*$"
            takes_break = "\n?" if wanted.endswith("\n") and not given.endswith("\n") else ""
            spans = [found.span() for found in re.finditer(whole + takes_break, flat, re.MULTILINE)]
            assert len(spans) == 1 or (spans and everywhere)
            middle = r"\s*" + r"\s*".join(map(re.escape, given.split())) + r"\s*" * bool(given.split())
        edges = [0, *(starts[at] for span in spans for at in span), len(before)]
        kept = [before[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        assert result.startswith(kept[0].encode(codec, lossless))
        assert result.endswith(kept[-1].encode(codec, lossless))
        if flat.startswith("\ufeff") and wanted != "\ufeff":
            assert result.startswith("\ufeff".encode(codec)), "the BOM must survive"
        # Stray bytes that an edit brings together may form a character, and a BOM in the texts is not literal.
        if len(spans) < 6 and not re.search("[\ufeff\ud800-\udfff]", before[1:] + old + new) and before[0] < "\udc00":
            assert re.fullmatch(middle.join(map(re.escape, kept)), result.decode(codec, lossless))

    def check(data: bytes, *texts: bytes) -> None:
        old, new = (text.decode(errors="replace") for text in texts)
        # Mutation seldom keeps wide text whole, so the same text is tried as UTF-16 too.
        for content in (data, data.decode(errors="replace").encode("utf-16")):
            for everywhere in (False, True):
                check_edit(content, old, new, everywhere)

    seeds = [("a\r\nb\nc\r\n", "a\nb", "a\nx\nb"), ("\tif a:\n\t\tb\nc", "if a:\n  b\n", "if a:\n  x\n    b\n")]
    seeds += [(b"caf\xe9\rb\r", "é\nb", "ü"), ("\ufeffa\r\n a\r\n", "a ", "b"), ("e\u0301 é", "é", ""), ("ab", "abc")]
    seeds += [(b"\xc3\xa9\xff a", "a", "b"), ("a b\r\n".encode("utf-16-be"), "b", "c"), ("a\n".encode("utf-32"), "a")]
    seeds += [("これは日本語のテキストです。a\n".encode("cp932"), "a", "本")]
    return check, seeds, ["\r\n", "\n", "\r", "\t", "  ", "\ufeff", "é", "\u0301", "😀"]


def reads(scratch: Path):
    from safemcp_filesystem.text import line_ranges
    from safemcp_filesystem.text.encoding import SAMPLE
    from safemcp_filesystem.text.grep import Grep
    from safemcp_filesystem.text.regex import Pattern

    fd, room = memfd_create("text"), SAMPLE

    def check(*fields: bytes) -> None:
        first, second = (field.decode(errors="ignore").replace("\0", "").encode() for field in fields)
        # The first sample, the window of a read or a chunk of a scan ends inside the second field.
        for edge, inside, tail in itertools.product((SAMPLE, 2 * room + 8, line_ranges.CHUNK), (1, 2, 3), (0, 128)):
            data = first.ljust(edge - inside, b"a") + second.ljust(inside + tail, b"a")
            os.ftruncate(fd, 0)
            os.pwrite(fd, data, 0)
            file = line_ranges.TextFile(fd, lambda scanned: None)
            file.check_encoding()
            assert file.read(line_ranges.WHOLE, len(data)).encode() == data
            assert data.startswith(file.read(line_ranges.WHOLE, room).partition("\n[Cut ")[0].encode())
            assert file.encoding.codec == "utf-8" and file.encoding.basis != "guess"
            if not second.isascii() and (wanted := second.decode()[0]).isprintable():
                pattern = Pattern(wanted, literal=True, ignore_case=False, checkpoint=lambda: None)
                grep = Grep(pattern, context=0, named=None, checkpoint=lambda: None)
                assert any(grep.search("f", data[:SAMPLE], io.BytesIO(data[SAMPLE:])))

    return check, [("a\n", "b"), ("é", "😀\n"), ("", "€")], ["\n", "é", "€", "😀"]
