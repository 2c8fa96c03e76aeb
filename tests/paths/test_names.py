"""Name rules as the operations meet them. tests/policy has the spellings."""

import pytest

from safemcp import AccessDenied
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.rules import Rules
from scoped import scoped


@pytest.fixture
def refused(top, snapshot):
    def refused(code, act, *arguments, **options):
        before = snapshot(top, modes=True)
        with pytest.raises(AccessDenied) as caught:
            act(*arguments, **options)
        assert caught.value.code == code
        assert snapshot(top, modes=True) == before

    return refused


@pytest.mark.parametrize(("name", "code"), [(".git", "protected"), (".ssh", "hidden"), ("private", "denied")])
def test_a_rule_holds_by_every_route(make_root, top, build, refused, name, code):
    build(
        top, {f"app/{name}/f": "kept", "app/a": "", "link": f"-> app/{name}", "new": f"-> app/{name}/n", "free/f": ""}
    )
    root = make_root(write=[top], deny=["private"])
    for path in (f"app/{name}/f", "link/f", "new", f"app/{name.upper()}/f", f"free/../{name}"):
        refused(code, root.write_text, path, "x")
        refused(code, root.open, path, "a")
        refused(code, root.update, path, bytes.upper)
        refused(code, root.chmod, path, 0o777)
        refused(code, root.mkdir, f"{path}/a/b", parents=True)
    for act in (root.rename, root.copy):
        refused(code, act, "free", name)
        refused(code, act, "free/f", "link/g")
        refused(code, act, "app", "elsewhere")
    refused(code, root.rename, "link/f", "taken")
    refused(code, root.remove, "link/f")
    refused(code, root.remove, "app", recursive=True)
    listed = {entry.name for entry in root.scandir("app")} | {entry.name for entry in root.walk()}
    assert (name in listed) == root.exists("link/f") == (code == "protected")
    if code != "protected":
        for path in ("link/f", "link/missing", f"app/{name}/../a"):
            refused(code, root.read_text, path)
        refused(code, root.copy, "link/f", "taken")
        refused(code, root.scandir, "link")


def test_a_protected_name_cannot_be_assembled(root, top, build, refused):
    build(top, {"staging/fish/config.fish": "", "link": "-> staging", "tree/.config": "-> ../staging"})
    refused("protected", root.rename, "staging", ".config")
    refused("protected", root.copy, "staging", ".config")
    refused("protected", root.rename, "link", ".config")
    refused("protected", root.copy, "tree", "tree2")


def test_a_protected_name_that_is_a_link_is_not_written_through(root, top, build, refused):
    build(top, {"rc": "kept", ".bashrc": "-> rc"})
    refused("protected", root.write_text, ".bashrc", "x")
    refused("protected", root.remove, ".bashrc")


def test_an_anchored_rule_cannot_be_shed_by_moving_its_parent(make_root, top, build, refused):
    build(top, {"conf/key": "secret", "other/key": "plain"})
    root = make_root(write=[top], deny=["./conf/key"])
    refused("denied", root.rename, "conf", "open")
    assert root.read_text("other/key") == "plain"


def test_unprotect_lifts_only_what_it_names(make_root, top, build, refused):
    build(top, {".git/hooks": None})
    root = make_root(write=[top], unprotect=[".git/hooks/**"])
    root.write_text(".git/hooks/pre-commit", "x")
    assert (top / ".git/hooks/pre-commit").read_text() == "x"
    refused("protected", root.write_text, ".git/config", "x")
    refused("protected", root.mkdir, "new/.git/hooks/a", parents=True)


def test_the_innermost_grant_decides(make_root, top, build, refused):
    build(top, {"a/docs/f": "kept", "a/docs/out": None, "link": "-> a/docs/f"})
    root = make_root(write=[top, top / "a/docs/out"], read=[top / "a/docs"])
    for path in ("a/docs/f", "link", "a/DOCS/f"):
        refused("read-only", root.write_text, path, "x")
    refused("read-only", root.rename, "a/docs/f", "f")
    refused("pinned", root.rename, "a", "b")
    for path in (".", "a", "a/docs/out"):
        refused("pinned", root.remove, path, recursive=True)
    root.copy("link", "a/docs/out/f")
    assert (top / "a/docs/out/f").read_text() == "kept"


def test_a_narrowed_view(root, top, build, refused):
    build(top, {"app/f": "", "other": "", "app/link": "-> ../other"})
    view = scoped(root, rules=lambda rules: rules.narrowed([Grant(f"{top}/app", f"{top}/app", True)]))
    refused("outside", view.read_text, "../other")
    refused("symlink-outside", view.read_text, "link")
    refused("pinned", view.remove, ".", recursive=True)
    with view:
        view.remove("f")
    assert not root.exists("app/f")
    assert root.exists("other")


def test_sealed_paths(root, top, build, refused):
    build(top, {"etc/policy": "kept", "link": "-> etc/policy", "staging/audit": ""})
    sealed = [f"{top}/etc/policy", f"{top}/log/audit"]
    view = scoped(root, rules=lambda rules: Rules(rules.policy, rules.grants, sealed))
    for path in ("etc/policy", "link", "etc/POLICY"):
        refused("sealed", view.write_text, path, "x")
    refused("pinned", view.rename, "etc", "old")
    refused("sealed", view.rename, "staging", "log")
    refused("protected", view.rename, "link", "log")
    assert view.read_text("link") == "kept"


def test_an_absolute_rule_follows_links_to_the_grant_but_none_inside(make_root, tmp_path, top, build, refused):
    build(tmp_path, {"home": "-> .", "top/key": "secret", "top/docs": "-> .git", "top/.git/config": ""})
    root = make_root(write=[top], deny=[f"{tmp_path}/home/top/key"], unprotect=[f"{tmp_path}/home/top/docs"])
    refused("denied", root.read_text, "key")
    refused("protected", root.write_text, ".git/config", "x")
