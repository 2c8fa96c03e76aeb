"""A name that exists means only itself, and every spelling that a result prints is taken back."""

import os
import unicodedata

import pytest

from git_scenes import stage

PAGE, OTHER = "app/[slug]/page.tsx", "app/u/page.tsx"
LATIN = os.fsdecode(b"caf\xe9")
NFC, NFD = (unicodedata.normalize(form, "résumé") for form in ("NFC", "NFD"))
# As stored, and as typed.
SPELLINGS = [
    (LATIN, r"caf\xe9"),
    (f"{LATIN}/a\nb", r'"caf\xe9/a\nb"'),
    (r"caf\xe9", r"caf\xe9"),
    ('q"uote', r'"q\"uote"'),
    (NFD, NFC),
    (NFC, NFD),
    (f"{NFC}/{NFD}", f"{NFC}/{NFC}"),
]


@pytest.fixture(scope="module")
def scene(make_repo, serve):
    yield from stage(make_repo, serve, "--deny", "*.key")


@pytest.mark.parametrize(("name", "other"), [(PAGE, OTHER), ("a*", "ab"), ("a?", "ab"), (":!b", "c"), ("a\\b", "ab")])
def test_a_name_that_exists_is_no_glob(scene, name, other):
    repo = scene({name: "mine\n", other: "other\n"})
    for path, text in [(name, "mine 2\n"), (other, "other 2\n")]:
        repo.write(path, text)
    for tool, arguments in [
        ("diff_unstaged", {}),
        ("diff", {"target": "HEAD"}),
        ("show", {"revision": "HEAD"}),
        ("grep", {"pattern": "e"}),
    ]:
        text = repo.ok(tool, paths=[name], **arguments)
        assert "mine" in text and "other" not in text, tool
    repo.ok("add", files=[name])
    assert "other" not in repo.git("diff", "--cached")
    repo.git("add", ".")
    repo.ok("reset", files=[name])
    assert "other 2" in repo.git("diff", "--cached")
    repo.ok("stash", files=[name])
    assert (repo.read(name), repo.read(other)) == ("mine\n", "other 2\n")
    repo.git("reset")
    repo.write(name, "mine 3\n")
    repo.ok("restore", files=[name])
    assert (repo.read(name), repo.read(other)) == ("mine\n", "other 2\n")


def test_a_name_that_only_history_holds(scene):
    repo = scene({PAGE: "1\n", OTHER: "1\n"})
    (repo.path / PAGE).unlink()
    repo.commit("remove")
    repo.commit("unrelated", {OTHER: "2\n"})
    assert "unrelated" not in repo.ok("log", paths=[PAGE])
    assert OTHER not in repo.ok("diff", target="HEAD~2..HEAD", paths=[PAGE])
    repo.ok("restore", files=[PAGE], source="HEAD~2")
    assert (repo.read(PAGE), repo.read(OTHER)) == ("1\n", "2\n")


@pytest.mark.parametrize(
    ("files", "staged"),
    [
        (["app/[slug]/"], [PAGE]),
        (["app/[slug]/*.tsx"], [PAGE]),
        ([f":/{PAGE}"], [PAGE]),
        ([".", f":!{PAGE}"], [OTHER]),
        (["app/[t-v]/page.tsx"], [OTHER]),
        (["*.tsx"], [PAGE, OTHER]),
    ],
)
def test_directories_exclusions_and_real_globs(scene, files, staged):
    repo = scene()
    for name in (PAGE, OTHER):
        repo.write(name, "")
    repo.ok("add", files=files)
    assert repo.git("ls-files").split("\n") == staged


@pytest.mark.parametrize(("stored", "typed"), SPELLINGS, ids=ascii)
def test_other_spellings_of_a_path(scene, stored, typed):
    repo = scene({"a": ""})
    repo.write(stored, "text\n")
    repo.ok("add", files=[typed])
    assert repo.ok("show", revision=f":{typed}") == "text\n"
    repo.ok("commit", message="second")
    assert repo.ok("show", revision=f"HEAD:{typed}") == "text\n"
    assert repo.ok("blame", path=typed).endswith("1) text")
    assert repo.ok("grep", pattern="text", paths=[typed]).endswith(":1:text")
    assert "second" in repo.ok("log", paths=[typed])
    repo.write(stored, "edited\n")
    printed = repo.ok("restore", files=[typed]).removeprefix("Restored:\n  ")
    repo.write(stored, "edited\n")
    repo.ok("restore", files=[printed])
    assert repo.read(stored) == "text\n"


def test_the_exact_spelling_wins_and_a_glob_takes_both(scene):
    repo = scene({NFC: "1\n", NFD: "1\n"})
    for name in (NFC, NFD):
        repo.write(name, "2\n")
    assert "2 files changed" in repo.ok("diff_unstaged", paths=[NFC[:2] + "*"], stat=True)
    repo.ok("restore", files=[NFD])
    assert (repo.read(NFC), repo.read(NFD)) == ("2\n", "1\n")


def test_no_spelling_reaches_a_denied_file(scene):
    repo = scene({f"{LATIN}.key": "secret\n"})
    for typed in (r"caf\xe9.key", r'"caf\351.k\145y"'):
        assert "secret" not in repo.error("show", revision=f"HEAD:{typed}")
        assert "secret" not in repo.error("blame", path=typed)


@pytest.mark.parametrize(("stored", "typed"), [(LATIN, r"caf\xe9"), (NFD, NFC), (NFC, NFD)], ids=ascii)
def test_other_spellings_of_a_ref_an_author_or_a_repository(scene, make_repo, stored, typed):
    repo = scene({"a": "1\n"})
    repo.branch(stored, {"a": "2\n"})
    repo.git("tag", f"v-{stored}")
    assert repo.ok("show", revision=f"{typed}:a") == "2\n"
    assert "+2" in repo.ok("diff", target=f"{typed}~1..{typed}")
    assert "first" in repo.ok("tag_list", pattern=f"*{typed}")
    assert "\\udc" not in repo.ok("checkout", branch_name=typed)
    assert repo.read("a") == "2\n"
    repo.ok("checkout", branch_name="main")
    repo.ok("merge", revision=typed)
    repo.ok("delete_branch", branch_name=typed)
    assert repo.git("branch") == "* main"
    if stored != LATIN:  # git itself stores a commit in UTF-8
        repo.git("commit", "--allow-empty", "-m", "theirs", f"--author={stored} <r@example.com>")
        assert "theirs" in repo.ok("log", author=typed)
    make_repo({"inner": ""}, repo.path / stored)
    assert repo.wire.ok("git_show", repo_path=f"{repo.path}/{typed}", revision="HEAD:") == "inner"
