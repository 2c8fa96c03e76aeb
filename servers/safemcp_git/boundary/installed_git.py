"""The git program on the host. It is trusted, and is found once, before confinement."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from safemcp import ConfinementError, PolicyError


class Program(NamedTuple):
    path: str
    local: tuple[str, ...]  # all that must be executable for it to work without a network
    transport: str
    version: tuple[int, ...]


def run_unconfined(path: str, *args: str, env: Mapping[str, str]) -> bytes:
    chosen = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
    ours = {name: value for name, value in os.environ.items() if name in chosen or not name.startswith("GIT_")}
    done = subprocess.run([path, *args], cwd="/", env={**ours, **env}, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise PolicyError("bad-value", f"git failed: {os.fsdecode(done.stderr).strip()}", "Mend your git settings.")
    return done.stdout


@functools.cache
def program() -> Program:
    path = shutil.which("git", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    nowhere = {"GIT_DIR": os.devnull}
    version = tuple(map(int, re.findall(rb"\d+", run_unconfined(path, "--version", env=nowhere)))) if path else ()
    if not path or version < (2, 32):
        raise ConfinementError("sandbox-failed", "There is no git 2.32 or later on PATH.", "Install it.")
    helpers = os.fsdecode(run_unconfined(path, "--exec-path", env=nowhere)).strip()
    if os.path.exists(f"{helpers}/git"):
        path = f"{helpers}/git"  # the one that git itself starts; the one on PATH may be a wrapper script
    with open(path, "rb") as file:
        loader = re.findall(rb"(/[\w/.+-]*/ld[\w.-]*\.so[\d.]*)\0", file.read(1 << 16))[:1]
    return Program(path, (path, *map(os.fsdecode, loader)), f"{helpers}/git-remote-http", version)
