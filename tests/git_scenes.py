"""What the tests of the writing tools share: a server with a fresh repository inside it, and a record of its state."""

import itertools
import os
import tempfile


class Scene:
    """A repository, with the server's tools aimed at it."""

    def __init__(self, tree, wire):
        self.tree, self.wire = tree, wire
        self.git, self.write, self.commit, self.path = tree.git, tree.write, tree.commit, tree.path

    def ok(self, tool, **arguments):
        return self.wire.ok(f"git_{tool}", repo_path=str(self.path), **arguments)

    def error(self, tool, **arguments):
        return self.wire.error(f"git_{tool}", repo_path=str(self.path), **arguments)

    def blocks(self, tool, **arguments):
        """The text of each content block of a call that must succeed."""
        result = self.wire.call(f"git_{tool}", repo_path=str(self.path), **arguments)
        assert not result.get("isError"), result
        return [block["text"] for block in result["content"]]

    def refused(self, tool, **arguments):
        """The text of a call that must fail and change nothing."""
        before = self.state()
        text = self.error(tool, **arguments)
        assert self.state() == before
        return text

    def state(self):
        files = {}
        for directory, directories, names in os.walk(self.path):
            directories[:] = [name for name in directories if name != ".git"]
            for name in itertools.chain(directories, names):
                path = self.path / directory / name
                files[path] = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        markers = [name for name in os.listdir(self.path / ".git") if name.startswith(("MERGE", "CHERRY", "rebase"))]
        refs = self.git("show-ref", check=False), self.read(".git/HEAD")
        return files, sorted(markers), refs, self.git("ls-files", "--stage")

    def read(self, name):
        return (self.path / name).read_text()

    def has(self, name):
        return os.path.lexists(self.path / name)

    def head(self):
        return self.git("rev-parse", "HEAD")

    def status(self):
        return self.git("status", "--short").split("\n")

    def subjects(self):
        return self.git("log", "--format=%s").split("\n")

    def branch(self, name, *commits):
        """Put a commit for each dict of files on a new branch, and come back."""
        self.git("switch", "-c", name)
        for number, files in enumerate(commits, 1):
            self.commit(f"{name} {number}", files)
        self.git("switch", "-")


def stage(make_repo, serve, *flags):
    """For a module's fixture: yields `scene(files)`, which makes repositories inside one that is served."""
    outer = make_repo({"outer": ""})
    with serve("-r", outer, *flags) as wire:
        yield lambda files=None: Scene(make_repo(files, tempfile.mkdtemp(dir=outer)), wire)
