"""A command that writes the work tree cannot run without the guard's word."""

from types import SimpleNamespace

import pytest

from safemcp_git.boundary import guard
from safemcp_git.boundary.access import INDEX, NETWORK, READ, Checked, WorkTree, is_query, require_declared

WRITE_THE_WORK_TREE = [
    "checkout-index --all",
    "cherry-pick --abort",
    "merge topic",
    "-c rerere.enabled=false rebase --continue",
    "reset --hard",
    "restore --quiet a.txt",
    "stash",
    "stash apply",
    "switch topic",
    "pull",
]


@pytest.mark.parametrize("access", [READ, INDEX, NETWORK])
@pytest.mark.parametrize("command", WRITE_THE_WORK_TREE)
def test_no_other_access_covers_the_work_tree(command, access):
    with pytest.raises(RuntimeError, match="is not among the commands"):
        require_declared(command.split(), access, object())


@pytest.mark.parametrize(("command", "access"), [("commit", INDEX), ("stash drop", INDEX), ("fetch", NETWORK)])
def test_a_write_cannot_pass_for_a_read(command, access):
    require_declared(command.split(), access, object())
    with pytest.raises(RuntimeError, match="is not among the commands of READ"):
        require_declared(command.split(), READ, object())


@pytest.mark.parametrize("command", ["write-tree", "update-index --unmerged", "symbolic-ref HEAD topic", "commit"])
def test_what_writes_anything_is_no_query(command):
    assert is_query(["-c", "core.warnAmbiguousRefs=false", "rev-parse", "HEAD"])
    assert not is_query(command.split())


def test_only_the_guard_gives_a_check_and_only_for_one_call():
    import safemcp_git.tools  # noqa: F401  (so that a subclass in any tool would be seen)

    with pytest.raises(TypeError):
        Checked()
    (passed,) = Checked.__subclasses__()
    assert passed.__module__ == guard.__name__
    call = object()
    checked = passed(SimpleNamespace(call=call), ())
    require_declared(["switch", "topic"], WorkTree(checked), call)
    with pytest.raises(RuntimeError, match="another call"):
        require_declared(["switch", "topic"], WorkTree(checked), object())
