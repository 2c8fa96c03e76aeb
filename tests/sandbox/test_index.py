"""The index stays right when inotify cannot help it."""

import errno
import os

import pytest

from safemcp import Policy
from safemcp.core.linux import inotify
from safemcp.core.policy.grants import find_grants
from safemcp.core.policy.rules import Rules
from safemcp.core.sandbox.index import Index
from safemcp.core.sandbox.plan import State


@pytest.mark.parametrize("trouble", ["overflow", "no watches"])
def test_it_falls_back_to_walking(work, monkeypatch, trouble):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "no watches left")

    if trouble == "no watches":
        monkeypatch.setattr(inotify, "add_watch", refuse)
    (work / ".bashrc").touch()
    policy = Policy(write=[work])
    index = Index(Rules(policy, find_grants(policy)), can_mask=True)
    index.refresh()
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for n in range(int(limit.read()) if trouble == "overflow" else 0):
            (work / "ab"[n % 2]).touch()
    (work / "sub/.ssh").mkdir(parents=True)
    (work / ".bashrc").unlink()
    assert index.refresh() == {f"{work}/sub/.ssh", f"{work}/.bashrc"}
    assert index.marks == {f"{work}/sub/.ssh": State.MASKED}
    index.close()


def test_the_search_for_something_to_conceal_ends_at_the_first_hidden_name(tmp_path, monkeypatch):
    for name in (".ssh", *(f"project{number}/src" for number in range(20))):
        (tmp_path / name).mkdir(parents=True)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    policy = Policy(write=[tmp_path])
    index = Index(Rules(policy, find_grants(policy)), can_mask=True, most_names=1000)
    index.refresh()
    assert (index.gave_up, listed) == (True, [str(tmp_path)])
