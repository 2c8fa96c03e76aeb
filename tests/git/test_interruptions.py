"""Another program's locks, and a full disk."""

import re
import subprocess
import threading
from pathlib import Path

import pytest

from git_scenes import Scene, stage
from wire import Wire, script

BIG = "".join(f"line {number}\n" for number in range(60_000))


@pytest.fixture(scope="module")
def scene(either_git, make_repo, serve):
    yield from stage(make_repo, serve)


@pytest.fixture
def busy(scene):
    """A repository whose index another program has locked for about a third of the time."""
    repo = scene({"a": "a\n", "notes": "1\n"})
    repo.branch("topic", *({f"t{number}": "t\n"} for number in range(6)))
    repo.commit("main", {"m": "m\n"})
    stop, lock = threading.Event(), repo.path / ".git/index.lock"

    def poll():
        while not stop.wait(0.01):
            try:
                lock.touch(exist_ok=False)
            except FileExistsError:
                continue
            stop.wait(0.005)
            lock.unlink()

    (thread := threading.Thread(target=poll)).start()
    yield repo
    stop.set()
    thread.join()


def test_adding_committing_and_stashing_beside_another_program(busy):
    for number in range(4):
        busy.write("a", f"{number}\n")
        busy.write(f"new{number}", "")
        busy.ok("stash", include_untracked=True)
        assert busy.read("a") != f"{number}\n" and not busy.has(f"new{number}")
        busy.ok("stash", action="pop")
        busy.ok("add", files=["."])
        busy.ok("commit", message=str(number))
        assert busy.git("show", "HEAD:a", f"HEAD:new{number}") == str(number)
    assert busy.git("stash", "list") == ""


def test_no_commit_or_edit_is_lost_beside_another_program(busy):
    picked = [f"topic {number}" for number in range(6, 0, -1)]
    for name in ("merged", "picked"):
        busy.ok("create_branch", branch_name=name)
    busy.ok("checkout", branch_name="picked")
    busy.ok("cherry_pick", revision="main..topic")
    assert busy.subjects() == [*picked, "main", "first"]
    busy.ok("checkout", branch_name="merged")
    busy.write("notes", "edited\n")
    busy.ok("merge", revision="topic")
    assert busy.git("diff", "picked", "HEAD") == "" and busy.read("notes") == "edited\n"
    busy.ok("restore", files=["notes"])
    busy.ok("checkout", branch_name="topic")
    busy.ok("rebase", upstream="main")
    assert busy.subjects() == [*picked, "main", "first"]


@pytest.mark.parametrize("name", ["index", "HEAD", "refs/heads/main"])
def test_a_lock_that_goes_is_waited_for(scene, name):
    repo = scene({"a": "a\n"})
    lock = repo.write(f".git/{name}.lock", "")
    (timer := threading.Timer(0.7, lock.unlink)).start()
    repo.ok("commit", message="again", amend=True)
    timer.join()
    assert repo.subjects() == ["again"]


@pytest.mark.parametrize(("tool", "revision"), [("merge", "topic"), ("cherry_pick", "main..topic")])
def test_a_lock_that_stays_leaves_nothing_half_done(scene, tool, revision):
    repo = scene({"a": "a\n"})
    repo.branch("topic", {"t": ""}, {"u": ""})
    repo.commit("main", {"m": ""})
    # With an index that is newer than its files, git has no reason to lock it before the step itself.
    subprocess.run(["touch", "-d", "1 hour ago", "a", "m"], cwd=repo.path, check=True)
    repo.git("status")
    lock = repo.write(".git/index.lock", "")
    assert "Another program holds" in repo.refused(tool, revision=revision)
    assert lock.exists() and not repo.has(".git/sequencer")


def test_a_lock_that_stays_does_not_cost_a_resolution(scene):
    repo = scene({"a": "a\n"})
    repo.branch("topic", {"a": "topic\n"}, {"t": ""})
    repo.commit("main", {"a": "main\n"})
    repo.error("cherry_pick", revision="main..topic")
    repo.write("a", "both\n")
    repo.git("add", "a")
    lock = repo.write(".git/index.lock", "")
    assert "abort" not in repo.refused("cherry_pick", action="continue")
    lock.unlink()
    repo.ok("cherry_pick", action="continue")
    assert repo.subjects() == ["topic 2", "topic 1", "main", "first"]


class SmallDisk:
    """A tmpfs in namespaces of its own, which git and the server enter."""

    def __init__(self, top):
        mount = 'mount -t tmpfs -o size=8m none "$0" && echo && exec cat'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen(["unshare", "-Urm", "sh", "-c", mount, top], **pipes)
        assert self.holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--mount", "--preserve-credentials"]
        self.path = Path(f"/proc/{self.holder.pid}/root{top}")

    def fill(self, leaving):
        spare = self.path / "spare"
        spare.write_bytes(b"x" * leaving)
        with pytest.raises(OSError, match="No space"):
            (self.path / "filler").write_bytes(b"x" * (8 << 20))
        spare.unlink()


@pytest.fixture
def cramped(either_git, make_repo, git_env, tmp_path):
    """A repository on a small disk, whose branch `topic` has larger files."""
    tree = make_repo({"big": "small\n", "notes": "1\n", "z": "1\n"})
    Scene(tree, None).branch("topic", {"big": BIG, "new": BIG + "more\n", "z": "2\n"})
    disk = SmallDisk(tmp_path)
    with disk.holder:
        subprocess.run([*disk.enter, "cp", "-r", tree, tmp_path / "repo"], check=True)
        with Wire(*disk.enter, script("safemcp-git"), "-r", tmp_path / "repo", env=git_env) as wire:
            yield disk, wire


def follow(text, repo, wire):
    """Take the numbered steps of a report, as a caller would."""
    for step in re.split(r"\n\d\. ", text)[2:]:
        sentence, *files = step.split("\n  ")
        if sentence.startswith("Delete"):
            for name in files:
                (repo / name).unlink()
        elif "git_restore" in sentence:
            source = re.search("source '(.*)'", sentence)
            wire.ok(
                "git_restore", files=files, staged="staged true" in sentence, **{"source": source[1]} if source else {}
            )
        elif "'abort'" in sentence:
            wire.ok(re.search(r"git_\w+", sentence)[0], action="abort")


@pytest.mark.parametrize(
    ("tool", "arguments", "diverged"),
    [
        ("checkout", {"branch_name": "topic"}, False),
        ("restore", {"files": ["big", "new"], "source": "topic"}, False),
        ("merge", {"revision": "topic"}, False),
        ("merge", {"revision": "topic"}, True),
        ("cherry_pick", {"revision": "topic"}, True),
        ("rebase", {"upstream": "topic"}, True),
        ("stash", {"action": "pop"}, False),
    ],
)
def test_a_full_disk_names_the_cause_the_damage_and_the_way_back(cramped, tool, arguments, diverged):
    disk, wire = cramped
    repo = disk.path / "repo"
    if diverged:
        (repo / "mine").write_text("mine\n")
        wire.ok("git_add", files=["mine"])
        wire.ok("git_commit", message="mine")
    if tool == "stash":
        wire.ok("git_restore", files=["big", "new"], source="topic", staged=True)
        wire.ok("git_stash")
    notes = "1\n" if tool == "rebase" else "edited\n"
    (repo / "notes").write_text(notes)
    disk.fill(leaving=200_000)
    text = wire.error(f"git_{tool}", **arguments)
    assert "The disk is full" in text and re.search(r"damaged.*:\n  big\n", text), text
    (disk.path / "filler").unlink()
    follow(text, repo, wire)
    wire.ok(f"git_{tool}", **arguments)
    assert [(repo / name).read_text() for name in ("big", "new", "notes")] == [BIG, BIG + "more\n", notes], text


def test_a_full_disk_that_damages_nothing(cramped):
    disk, wire = cramped
    (disk.path / "repo/notes").write_text("edited\n")
    disk.fill(leaving=0)
    for tool, arguments in [("add", {"files": ["."]}), ("stash", {}), ("create_branch", {"branch_name": "b"})]:
        assert "The disk is full" in (text := wire.error(f"git_{tool}", **arguments))
        assert "No file in the work tree was changed" in text
    assert (disk.path / "repo/notes").read_text() == "edited\n"
