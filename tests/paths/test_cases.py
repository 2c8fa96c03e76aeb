"""One table of paths, over every operation and resolver, against the unconfined call on a twin tree."""

import ctypes
import errno
import itertools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safemcp import AccessDenied, Policy, Root, resolve_within

TREE = {
    "top/file": "one",
    "top/spare": "spare",
    "top/dir/inner": "two",
    "top/dir/sub": None,
    "top/dir/up": "-> ..",
    "top/é 名\n\udcff": "odd",
    "top/link": "-> file",
    "top/chain": "-> link",
    "top/dirlink": "-> dir/sub",
    "top/absolute": "-> $/top/dir/inner",
    "top/aliased": "-> $/alias/file",
    "top/round": "-> ../top/file",
    "top/across": "-> ../second/file",
    "top/dangling": "-> nothing",
    "top/loop": "-> loop",
    "top/dir/sub/deep": None,
    "top/dangling-chain": "-> dangling",
    "top/dangling-deep": "-> nothing/more",
    "top/dir-chain": "-> dirlink",
    "top/to-file-slash": "-> file/",
    "top/to-file-dot": "-> file/.",
    "top/to-file-dots": "-> file/..",
    "top/to-dir-slash": "-> dir/sub/",
    "top/to-dir-dot": "-> dir/sub/.",
    "top/to-dir-dots": "-> dir/sub/deep/..",
    "top/to-nothing-slash": "-> nothing/",
    "top/to-nothing-dot": "-> nothing/.",
    "top/to-nothing-dots": "-> nothing/..",
    "top/to-link-slash": "-> link/",
    "top/to-loop-slash": "-> loop/",
    "top/to-slash-chain": "-> to-file-slash",
    "top/absolute-slash": "-> $/alias/file/",
    "top/out": "-> ../top-secret",
    "top/outfile": "-> $/top-secret/file",
    "top/outnew": "-> ../top-secret/new",
    "alias": "-> top",
    "second/file": "second",
    "top-secret/file": "secret",
}
NAMES = [
    *("file", "dir/sub", "dir/sub/deep", "new", "link", "chain", "dirlink", "dir-chain", "loop", "absolute-slash"),
    *(name.removeprefix("top/") for name in TREE if name.startswith(("top/to-", "top/dangling"))),
]
ENDINGS = ["/", "//", "/.", "/./", "/..", "/../", "/new", "/new/"]
INSIDE = [
    *("./file", "$/top/file", "dir", "dir/", "dir//inner", "dir/./inner", "dir/../file", "missing/../file"),
    *("file/../spare", "é 名\n\udcff", "dirlink/../inner", "dir/up/file", "absolute", "aliased", "round", "spare"),
    *("../top/file", "across", "$/second/file", "n" * 255, "n" * 256, "missing/../new", "dir/sub/a/b"),
    *(".", "dir/.."),
    *NAMES,
]
ENDED = [name + ending for name in NAMES for ending in ENDINGS]
OUTSIDE = [
    *("..", "../", "dir/../..", "dir/../../", "dir/up/..", "../top-secret/file", "$/top-secret/file", "out/file"),
    *("$/top-secret/new", "out/new", "out/../top-secret/file", "$/top/../top-secret", "file\0", "dir\0/../file"),
    "/proc/self/root$/top-secret/file",
]
LINKS_OUT = ["out", "outfile", "outnew"]


def put(path, mode):
    with open(path, mode) as file:
        file.write("new")


def put_confined(root, path, mode):
    with root.open(path, mode) as file:
        file.write("new")


def read(path):
    with open(path, "rb") as file:
        return file.read()


def update(path):
    with open(path, "r+b") as file:
        content = file.read()
        file.seek(0)
        file.write(content.upper())


def libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), function)


def remove(path):
    libc("remove", os.fsencode(path))


def remove_tree(path):
    """As `rm -r`, which refuses a last `..` too."""
    try:
        remove(path)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY or path.rstrip("/").endswith("/.."):
            raise
        shutil.rmtree(path)


def rename(source, target):
    at_fdcwd, rename_noreplace = -100, 1
    libc("renameat2", at_fdcwd, os.fsencode(source), at_fdcwd, os.fsencode(target), rename_noreplace)


def make_all(path):
    """As `mkdir -p`."""
    try:
        os.mkdir(path)
    except FileNotFoundError:
        with suppress(FileExistsError):
            make_all(os.path.dirname(path.rstrip("/")))
        if not os.path.isdir(path):
            os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise


def copy(top, source, target):
    """No system call copies, so copy to a free name and rename that."""
    draft = top.parent / "draft"
    if os.path.isdir(source):
        if not os.path.lexists(target) and Path(target).parent.is_relative_to(os.path.realpath(source)):
            raise OSError(errno.EINVAL, "As for cp and rename, a directory cannot go inside itself")
        shutil.copytree(source, draft, symlinks=True)
    else:
        shutil.copy(source, draft)
    try:
        rename(draft, target)
    except OSError:
        remove_tree(str(draft))
        raise


def below(path):
    os.listdir(path)
    return sorted(os.path.relpath(f"{at}/{name}", path) for at, dirs, files in os.walk(path) for name in dirs + files)


# name: (confined, unconfined), where `t` is the granted directory.
FOLLOWING = {
    "read": (lambda r, p: r.read_bytes(p), lambda t, p: read(p)),
    "stat": (lambda r, p: r.stat(p).st_mode, lambda t, p: os.stat(p).st_mode),
    "birthtime": (lambda r, p: r.birthtime(p) != 0, lambda t, p: bool(os.stat(p))),
    "scandir": (lambda r, p: sorted(e.name for e in r.scandir(p)), lambda t, p: sorted(os.listdir(p))),
    "walk": (lambda r, p: sorted(e.relative for e in r.walk(p)), lambda t, p: below(p)),
    "write": (lambda r, p: r.write_text(p, "new"), lambda t, p: put(p, "w")),
    "append": (lambda r, p: r.write_bytes(p, b"new", append=True), lambda t, p: put(p, "a")),
    "open-w": (lambda r, p: put_confined(r, p, "w"), lambda t, p: put(p, "w")),
    "open-a": (lambda r, p: put_confined(r, p, "a"), lambda t, p: put(p, "a")),
    "update": (lambda r, p: r.update(p, bytes.upper), lambda t, p: update(p)),
    "chmod": (lambda r, p: r.chmod(p, 0o750), lambda t, p: os.chmod(p, 0o750)),
    "open-x": (lambda r, p: put_confined(r, p, "x"), lambda t, p: put(p, "x")),
    "mkdir": (lambda r, p: r.mkdir(p), lambda t, p: os.mkdir(p)),
    "mkdir-all": (lambda r, p: r.mkdir(p, parents=True, exist_ok=True), lambda t, p: make_all(p)),
    "copy-from": (lambda r, p: r.copy(p, "made"), lambda t, p: copy(t, p, f"{t}/made")),
}
NOT_FOLLOWING = {
    "lstat": (lambda r, p: r.stat(p, follow_symlinks=False).st_mode, lambda t, p: os.lstat(p).st_mode),
    "readlink": (lambda r, p: os.path.basename(r.readlink(p)), lambda t, p: os.path.basename(os.readlink(p))),
    "remove": (lambda r, p: r.remove(p), lambda t, p: remove(p)),
    "remove-tree": (lambda r, p: r.remove(p, recursive=True), lambda t, p: remove_tree(p)),
    "rename-from": (lambda r, p: r.rename(p, "made"), lambda t, p: rename(p, f"{t}/made")),
    "rename-to": (lambda r, p: r.rename("spare", p), lambda t, p: rename(f"{t}/spare", p)),
    "rename-tree-to": (lambda r, p: r.rename("dir", p), lambda t, p: rename(f"{t}/dir", p)),
    "copy-to": (lambda r, p: r.copy("spare", p), lambda t, p: copy(t, f"{t}/spare", p)),
    "copy-tree-to": (lambda r, p: r.copy("../second", p), lambda t, p: copy(t, f"{t}/../second", p)),
}
OPERATIONS = FOLLOWING | NOT_FOLLOWING

# The cases of the table in which we differ on purpose, with our error, under their names in docs/api.md.
DIFFERENT = {
    "A granted directory stays": {
        (operation, case): errno.EACCES
        for operation in ("remove", "remove-tree", "rename-from")
        for case in (".", "dir/..")
    },
    "No directory is made only to be left": {
        ("mkdir-all", case): errno.ENOENT for case in ("missing/../file", "missing/../new", "new/..", "new/../")
    },
}

every_resolver = pytest.mark.parametrize("resolver", ["openat2", "walk", "ENOSYS", "EAGAIN"])


def outcome(act, *arguments):
    try:
        return "done", act(*arguments)
    except OSError as error:
        return "failed", error.errno


def state(path):
    """All that a call could change below `path`. It is taken thousands of times, so it avoids pathlib."""
    with os.scandir(path) as entries:
        return {entry.name: (entry.stat(follow_symlinks=False).st_mode, content(entry)) for entry in entries}


def content(entry):
    if entry.is_symlink():
        return re.sub(".*/(ours|theirs)/", "$/", os.readlink(entry))
    return state(entry) if entry.is_dir() else read(entry)


class Twins:
    """Two equal trees: one for a Root, and one for the plain calls."""

    def __init__(self, base, build, make_root):
        self.ours, self.theirs = base / "ours", base / "theirs"
        self._build, self._make_root = build, make_root
        self.root = None
        self._plant()
        self.pristine = state(self.ours)

    def _plant(self):
        if self.root:
            self.root.close()
        for base in (self.ours, self.theirs):
            shutil.rmtree(base, ignore_errors=True)
            self._build(base, TREE)
        self.root = self._make_root(write=[self.ours / "top", self.ours / "second"])

    def compare(self, confined, unconfined, *cases):
        """The outcome and the tree afterwards, ours and then theirs."""
        top = self.theirs / "top"
        got = outcome(confined, self.root, *(case.replace("$", str(self.ours)) for case in cases))
        want = outcome(unconfined, top, *(os.path.join(top, case.replace("$", str(self.theirs))) for case in cases))
        our_tree, their_tree = state(self.ours), state(self.theirs)
        if our_tree != self.pristine or their_tree != self.pristine:
            self._plant()
        return (got, our_tree), (want, their_tree)


@pytest.fixture
def twins(other_device, build, make_root):
    return Twins(other_device, build, make_root)


@every_resolver
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.slow
def test_inside_it_does_what_the_unconfined_call_does(operation, twins, resolver):
    different = {key: code for cases in DIFFERENT.values() for key, code in cases.items()}
    cases = list(INSIDE)
    if resolver in ("openat2", "walk"):  # the others are only ways of coming to the walk
        cases += ENDED
    if operation in NOT_FOLLOWING:
        cases += LINKS_OUT
    for case in cases:
        ours, theirs = twins.compare(*OPERATIONS[operation], case)
        if code := different.get((operation, case)):
            assert ours == (("failed", code), twins.pristine) != theirs, case
        else:
            assert ours == theirs, case


def test_a_rename_with_two_faults_names_the_one_that_the_kernel_does(twins):
    cases = ["file", "file/", "file/x", "new", "new/", "new/.", "dir", "dirlink/", "dirlink/.", "dir/sub/..", "loop/x"]
    for source, target in itertools.product(cases, repeat=2):
        ours, theirs = twins.compare(Root.rename, lambda top, *paths: rename(*paths), source, target)
        assert ours == theirs, (source, target)


@pytest.mark.parametrize("case", ["dir/sub/..", "dir/sub/.", "dirlink/../", "dirlink/./"])
def test_a_last_dot_is_refused_with_the_remedy(root, tmp_path, build, case):
    build(tmp_path, TREE)
    for act in (root.remove, lambda path: root.remove(path, recursive=True), lambda path: root.rename(path, "made")):
        with pytest.raises(OSError, match="give the directory's own name"):
            act(case)


@every_resolver
@pytest.mark.parametrize("operation", OPERATIONS)
def test_outside_it_refuses_and_changes_nothing(operation, make_root, tmp_path, build, snapshot):
    build(tmp_path, TREE)
    assert read(tmp_path / "top/out/file") == read(tmp_path / "top/outfile") == b"secret"
    root, before = make_root(write=[tmp_path / "top"]), snapshot(tmp_path, modes=True)
    for case in OUTSIDE + ([*LINKS_OUT, "out/", "across"] if operation in FOLLOWING else []):
        with pytest.raises(AccessDenied) as caught:
            OPERATIONS[operation][0](root, case.replace("$", str(tmp_path)))
        assert caught.value.code in ("outside", "symlink-outside"), case
        assert not root.exists(case.replace("$", str(tmp_path)))
    assert snapshot(tmp_path, modes=True) == before


@pytest.mark.slow
def test_the_resolvers_agree_with_each_other_and_the_kernel(tmp_path, build):
    build(tmp_path, TREE)
    top = tmp_path / "top"
    names = ["..", "..", ".", "", "dir", "dir", "missing", *sorted({name.split("/")[-1] for name in TREE})]
    inside = {path.stat().st_ino for path in [top, *top.rglob("*")] if not path.is_symlink()}

    @settings(max_examples=1500)
    @given(st.lists(st.sampled_from(names), min_size=1, max_size=6).map("/".join))
    def check(relative):
        path = f"{top}/{relative}"
        got, walked, kernel = (outcome(lambda stat=stat: stat(path).st_ino) for stat in (fast.stat, slow.stat, os.stat))
        assert got == walked
        assert got[0] == "failed" or got[1] in inside
        if got == ("failed", errno.EACCES):
            assert {"..", "across", *LINKS_OUT} & set(relative.split("/"))
        else:
            assert got == kernel

    with Root(top) as fast, Root(Policy(write=[top], without=["openat2"])) as slow:
        check()


def test_a_grant_given_through_a_link_answers_to_both_names(make_root, tmp_path, build):
    build(tmp_path, TREE)
    root = make_root(write=[tmp_path / "alias"])
    assert root.read_text(tmp_path / "alias/file") == root.read_text(tmp_path / "top/file") == "one"


def test_a_single_file_can_be_granted(make_root, tmp_path, build):
    build(tmp_path, TREE)
    root = make_root(read=[tmp_path / "top/file"])
    assert root.read_text(tmp_path / "top/file") == "one"
    assert not root.exists(tmp_path / "top/spare")
    assert not root.exists(tmp_path / "top")


@pytest.mark.parametrize(
    ("path", "code"), [("a/" * 20_000, errno.ENAMETOOLONG), ("\ud800", errno.EILSEQ)], ids=range(2)
)
def test_impossible_paths(root, path, code):
    assert outcome(root.read_bytes, path) == outcome(root.write_bytes, path, b"") == ("failed", code)


def test_a_closed_root_says_so(root):
    root.close()
    with pytest.raises(ValueError, match="closed"):
        root.read_text("file")


def test_resolve_within(tmp_path, build):
    build(tmp_path, TREE | {f"top/c{n}": f"-> c{n + 1}" for n in range(1500)})
    top = tmp_path / "top"
    for path, real in {"chain": "file", "": "", "dirlink/../new": "dir/new", f"{top}/absolute": "dir/inner"}.items():
        assert resolve_within(top, path) == resolve_within(tmp_path / "alias", path) == str(top / real)
    for path in [*OUTSIDE, *LINKS_OUT, "loop/../outfile"]:
        with pytest.raises(AccessDenied):
            resolve_within(top, path.replace("$", str(tmp_path)))
    assert outcome(resolve_within, top, "c0") in [("failed", errno.ELOOP), ("done", f"{top}/c1500")]
