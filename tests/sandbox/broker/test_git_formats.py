"""The broker reads git's files as git does, or refuses them."""

import contextlib
import random
import subprocess

import pytest

from safemcp.core.sandbox.broker.git import config, index

PIECES = [
    *("[core]", "[Core]", '[a "b"]', '[a "b\\"c"]', "[a.B]", '[a ""]', "[a", "]", '"', "\\", "\\\n", "\\n", "\\q"),
    *(
        "pager",
        "Key",
        "x-1",
        "=",
        " = ",
        "v",
        "#",
        ";",
        " ",
        "\t",
        "\r\n",
        "\r",
        "\ufeff",
        "é",
        *["\n", "\nk = v\n"] * 4,
    ),
]


@pytest.mark.slow
def test_a_configuration_that_we_accept_means_the_same_to_git(tmp_path):
    choose, compared = random.Random(0), 0
    while compared < 400:
        content = ("[s]\n" + "".join(choose.choices(PIECES, k=choose.randint(1, 9)))).encode()
        with contextlib.suppress(ValueError):
            ours = [(str(entry), entry.value) for entry in config.parse(content)]
            (tmp_path / "config").write_bytes(content)
            done = subprocess.run(["git", "config", "-zl", "-f", tmp_path / "config"], capture_output=True)
            if done.returncode:  # then git runs nothing at all
                continue
            listed = [entry.partition("\n") for entry in done.stdout.decode().split("\0")[:-1]]
            theirs = [(name, value if has_value else None) for name, has_value, value in listed]
            assert spaced(ours) == spaced(theirs), content
            compared += 1


def spaced(entries):
    """Versions of git differ in what they make of spaces and tabs in a value."""
    return [(name, value and value.split()) for name, value in entries]


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(("object_format", "size"), [("sha1", 20), ("sha256", 32)])
def test_git_reads_an_index_that_we_have_marked(host, work, version, object_format, size):
    names = sorted(f"dir/{'n' * length}" for length in range(1, 12))
    host(f"git init -q --object-format={object_format}; mkdir dir; touch {' '.join(names)}; git add .")
    host(
        f"touch later; git add -N later; git update-index --index-version {max(version, 3)}" if version > 2 else "true"
    )
    content = (work / ".git/index").read_bytes()
    entries = list(index.entries(content, size))[: len(names)]
    assert [entry.path.decode() for entry in entries] == names

    (work / ".git/index").write_bytes(
        index.with_marks(content, size, dict.fromkeys(entries[:9], index.Mark(True, None)))
    )
    listed = host("git fsck 2>&1 > /dev/null | grep -v notice || true; git ls-files -t dir").splitlines()
    assert listed == [f"{'S' if at < 9 else 'H'} {name}" for at, name in enumerate(names)]


def test_an_index_that_leads_out_of_the_work_tree_is_refused(make, work):
    sh = make()
    sh.ok("git init -q; mkdir ab; touch ab/file; git add .")
    before = (work / ".git/index").read_bytes()
    [denial] = sh("sed s,ab/file,../file, .git/index > .git/index.lock; mv .git/index.lock .git/index").denials
    assert "outside the work tree" in denial.message
    assert (work / ".git/index").read_bytes() == before


def test_an_index_with_a_very_long_path_is_refused():
    entry = bytes(60) + b"\x0f\xff\0" + b"a" * 5000 + b"\0"
    with pytest.raises(ValueError, match="too long"):
        list(index.entries(b"DIRC\0\0\0\4\0\0\0\1" + entry, 20))
