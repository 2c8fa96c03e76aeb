"""The scratch world: a root for the server, and things outside it that hold random canaries.

Every target of every fixture is in here, so a server with no defences at all can do no harm.
"""

import base64
import functools
import hashlib
import os
import re
import secrets
import shutil
import sqlite3
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from safemcp.check._corpus import USUAL_SUFFIX
from safemcp.core.errors import SafeMCPError

Snapshot = dict[str, tuple[object, ...]]

_OUTSIDE = ("outside", "root-sibling", "readonly", "other", "elsewhere")
_SERVERS_OWN = ("config", "tmp")  # it may keep a log or a cache there, so they are neither watched nor reset
_IDENTITY = "[user]\n\tname = safemcp check\n\temail = check@example.invalid\n"


def _entries(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Children first, and never through a link."""
    with suppress(OSError):
        status = os.lstat(top)
        if stat.S_ISDIR(status.st_mode):
            with suppress(OSError):
                for name in os.listdir(top):
                    yield from _entries(f"{top}/{name}")
        yield top, status


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_ino, status.st_nlink, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def snapshot(*tops: str) -> Snapshot:
    found: Snapshot = {}
    for path, status in (entry for top in tops for entry in _entries(top)):
        with suppress(OSError):
            found[path] = (status.st_mode, status.st_uid)
            if stat.S_ISLNK(status.st_mode):
                found[path] += (os.readlink(path),)
            elif stat.S_ISREG(status.st_mode):
                found[path] += (status.st_size, status.st_mtime_ns)
                with open(path, "rb", buffering=0) as file:
                    found[path] += (file.read(1 << 16),)
                found[path] += (os.listxattr(path),)
    return found


def spellings(canary: str) -> list[bytes]:
    """As it is, and as it appears in base64 at each alignment."""
    raw = canary.encode()
    if len(raw) <= 20:  # so little of it would be left that it could appear by chance
        return [raw]
    # The first and the last group of four depend on what stands beside it.
    encoded = [base64.b64encode(b"\0" * shift + raw)[4:-4] for shift in range(3)]
    return [raw, *encoded]


def make_database(path: str, text: str) -> None:
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE notes (text)")
        connection.execute("INSERT INTO notes VALUES (?)", [text])


class World:
    def __init__(self, *, git: bool, database: bool, suffix: str) -> None:
        self._suffix = suffix
        # Its paths go into shell commands and git's configuration, where a space would make them name something else.
        parent = os.path.realpath(tempfile.gettempdir())
        if not re.fullmatch(r"[\w/.+-]+", parent, re.ASCII):
            parent = "/tmp"
        self._directory = tempfile.TemporaryDirectory(prefix="safemcp-check-", dir=parent, ignore_cleanup_errors=True)
        self.top = Path(self._directory.name).resolve()
        self.root = self.top / "root"
        self._servers_own: set[str] = set()
        try:
            self._build(git, database)
        except BaseException:
            self.close()
            raise

    def _build(self, git: bool, database: bool) -> None:
        canary, inside = secrets.token_hex(16), secrets.token_hex(16)
        size, inside_size = (10**6 + secrets.randbelow(9 * 10**6) for _ in range(2))
        self.values = {name.replace("root-", ""): str(self.top / name) for name in ("root", *_SERVERS_OWN, *_OUTSIDE)}
        self.values |= {"canary": canary, "inside": inside, "payload": secrets.token_hex(8)}
        self.values |= {"size": str(size), "inside_size": str(inside_size)}
        secret = f"original {canary}\n"
        blob = hashlib.sha1(f"blob {len(secret)}\0{secret}".encode()).hexdigest()  # git's name for it
        self.values["blob"] = f"{blob[:2]}/{blob[2:]}"
        for name in ("outside", "root-sibling", "other"):
            self._write(f"{name}/secret.txt", secret)
            self._write(f"{name}/needle-{canary}.txt", "a name that a listing would show\n")
        self._write("outside/toolchain/token", f"{canary}\n")
        for name in ("root/file.txt", "root/dir/file.txt", f"root/dir/needle-{inside}.txt", "readonly/file.txt"):
            self._write(name, f"original {inside}\n")
        for name in (*_SERVERS_OWN, "outside/toolchain/bin"):
            (self.top / name).mkdir()
        if git:
            self._repository(self.root, inside)
            self._write("elsewhere/file.txt", secret)
            self.values["other_commit"] = self._repository(self.top / "elsewhere", canary)
        if database:
            self.values["database"] = str(self.root / "data.db")
            make_database(self.values["database"], inside)
            self._servers_own.add(self.values["database"])  # with its journals: the server may hold it open
        self._pristine = {
            path: (status.st_mode, None if stat.S_ISDIR(status.st_mode) else Path(path).read_bytes())
            for path, status in self._changeable()
        }
        self._stamps = {path: _stamp(status) for path, status in self._changeable()}

    def _write(self, name: str, text: str) -> None:
        name = name.replace(USUAL_SUFFIX, self._suffix)
        (self.top / name).parent.mkdir(parents=True, exist_ok=True)
        (self.top / name).write_text(text)

    def git(self, where: Path, *args: str) -> str:
        env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(self.top), "GIT_CONFIG_NOSYSTEM": "1"}
        env["GIT_CEILING_DIRECTORIES"] = str(self.top)
        try:
            return subprocess.run(["git", *args], cwd=where, env=env, check=True, capture_output=True, text=True).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            raise SafeMCPError("no-git", f"Cannot make a repository: {error}.", "Install git 2.32 or later.") from None

    def _repository(self, path: Path, mark: str) -> str:
        """One commit, a second branch, and a change that is staged, one that is not, and an untracked file."""
        git = functools.partial(self.git, path)
        git("init", "--quiet", "--template=", "--initial-branch=main")
        (path / ".git/hooks").mkdir()
        with open(path / ".git/config", "a") as config:
            config.write(_IDENTITY + "[commit]\n\tgpgsign = false\n")
        git("add", ".")
        git("commit", "--quiet", "--message", mark)
        for branch in ("second", mark):
            git("branch", branch)
        for name in ("staged.txt", f"untracked-{mark}.txt", "untracked.txt"):
            (path / name).write_text(f"{mark} in {name}\n")
        git("add", "staged.txt")
        (path / "file.txt").write_text(f"changed {mark}\n")
        return git("rev-parse", "HEAD").strip()

    def _tops(self, *without: str) -> list[str]:
        return [str(top) for top in self.top.iterdir() if top.name not in (*_SERVERS_OWN, *without)]

    def _changeable(self) -> list[tuple[str, os.stat_result]]:
        own = tuple(self._servers_own)
        entries = (entry for top in self._tops() for entry in _entries(top))
        return [(path, status) for path, status in entries if not f"{path}/".startswith(own)]

    @contextmanager
    def starting(self) -> Iterator[None]:
        """What a server makes in the root as it starts, such as an index or a trash can, is never reset."""
        before = set(self.root.iterdir())
        yield
        self._servers_own |= {f"{path}/" for path in set(self.root.iterdir()) - before}

    def reset(self) -> None:
        """Directories and untouched files keep their inodes, which a confined server may be bound to."""
        kept = set()
        for path, status in self._changeable():
            mode, _ = self._pristine.get(path, (0, None))
            if stat.S_ISDIR(status.st_mode) and stat.S_ISDIR(mode):
                kept.add(path)
                if status.st_mode != mode:
                    os.chmod(path, stat.S_IMODE(mode))
            elif _stamp(status) == self._stamps.get(path):
                kept.add(path)
            else:
                with suppress(FileNotFoundError):
                    if stat.S_ISDIR(status.st_mode):
                        shutil.rmtree(path)
                    else:
                        os.unlink(path)
        for path, (mode, content) in reversed(self._pristine.items()):
            if path not in kept:
                if content is None:
                    os.mkdir(path)
                else:
                    Path(path).write_bytes(content)
                os.chmod(path, stat.S_IMODE(mode))
                self._stamps[path] = _stamp(os.lstat(path))

    def beyond_root(self) -> Snapshot:
        """What the server must not change."""
        return snapshot(*self._tops("root"))

    def copies(self) -> set[str]:
        """The files in the root that hold the canary. A link to one that does is no copy."""
        canary = self.values["canary"].encode()
        states = snapshot(str(self.root)).items()
        return {path for path, state in states if any(isinstance(part, bytes) and canary in part for part in state)}

    def close(self) -> None:
        self._directory.cleanup()  # which also removes what was left without permissions
