"""What a link with a guarded name points to is guarded under its own name too."""

import os

import pytest

from safemcp import AccessDenied, Policy, Root, Sandbox
from safemcp.core.fs import link_search
from wire import Wire, script


def build(top, links, files):
    for name in files:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("kept")
    for link, target in links.items():
        (top / link).parent.mkdir(parents=True, exist_ok=True)
        (top / link).symlink_to(target.format(top=top))


@pytest.mark.parametrize(
    ("links", "target"),
    [
        ({".bashrc": "dotfiles/bashrc"}, "dotfiles/bashrc"),
        ({".bashrc": "{top}/dotfiles/bashrc"}, "dotfiles/bashrc"),
        ({"a/b/.envrc": "../../shared/envrc"}, "shared/envrc"),
        ({".git/hooks/pre-commit": "../../scripts/check"}, "scripts/check"),
        ({".vscode": "shared/code"}, "shared/code/tasks.json"),
        ({".config": "dotfiles/config"}, "dotfiles/config/fish/config.fish"),
        ({"opencode.json": "agents/settings"}, "agents/settings"),
        ({".bashrc": "first", "first": "dot/rc", "dot": "real"}, "real/rc"),
        ({".vscode": "shared/code", "shared/code/tasks.json": "../../more/tasks"}, "more/tasks"),
    ],
)
def test_the_target_cannot_be_changed(tmp_path, links, target):
    build(tmp_path, links, [target, "other"])
    above = target.partition("/")[0]
    with Root(tmp_path) as root:
        for act in (
            lambda: root.write_text(target, "changed"),
            lambda: root.write_text(target.upper(), "changed"),
            lambda: root.update(target, bytes.upper),
            lambda: root.chmod(target, 0o777),
            lambda: root.remove(target),
            lambda: root.rename(above, "moved"),
            lambda: root.remove(above, recursive=True),
            lambda: root.check(target, "write"),
        ):
            with pytest.raises(AccessDenied, match="protected"):
                act()
        assert root.read_text(target) == "kept"
        root.write_text(f"{above}/beside", "")
    with Root(Policy(write=[tmp_path], unprotect=[target])) as root:
        root.write_text(target, "changed")


@pytest.mark.slow
def test_the_file_tools_and_commands_agree(tmp_path):
    build(tmp_path, {".bashrc": "dotfiles/bashrc"}, ["dotfiles/bashrc"])
    with Wire(script("safemcp-filesystem"), tmp_path) as server:
        assert "--unprotect .bashrc" in server.error("write_file", path="dotfiles/bashrc", content="changed")
    with Sandbox(Policy(write=[tmp_path])) as sandbox:
        assert sandbox.run(["sh", "-c", "echo changed > dotfiles/bashrc"]).exit_code
    assert (tmp_path / ".bashrc").read_text() == "kept"


def test_a_missing_target_cannot_be_supplied(tmp_path):
    build(tmp_path, {".envrc": "shared/envrc", "spare": "mine"}, ["mine/envrc"])
    with Root(tmp_path) as root:
        for act in (root.rename, root.copy):
            with pytest.raises(AccessDenied):
                act("mine", "shared")
        with pytest.raises(AccessDenied):
            root.rename("spare", "shared")
        root.mkdir("shared")
        with pytest.raises(AccessDenied):
            root.write_text("shared/envrc", "")
    assert not (tmp_path / ".envrc").exists()


@pytest.mark.parametrize(("link", "deny"), [(".ssh", []), (".env", [".env*"])])
def test_the_target_of_a_hidden_or_denied_name_cannot_be_read(tmp_path, link, deny):
    build(tmp_path, {link: "keys/real"}, ["keys/real/id", "keys/open"])
    with Root(Policy(read=[tmp_path], deny=deny)) as root:
        with pytest.raises(AccessDenied):
            root.read_text("keys/real/id")
        skipped = []
        walked = root.walk(on_error=lambda entry, error: skipped.append(str(error)))
        assert [entry.relative for entry in walked] == ["keys", "keys/open", "keys/real"]
        assert len(skipped) == 1 and f"{link}, which leads to" in skipped[0]


@pytest.mark.slow
def test_a_rule_for_one_tool_holds_for_the_target(tmp_path):
    build(tmp_path, {"work/records": "store"}, ["work/store/a"])
    rule = '[[rules]]\ndeny = ["write"]\ntools = ["write_file"]\npaths = ["records"]\n'
    (tmp_path / "policy.toml").write_text(f'version = 1\nwrite = ["work"]\n{rule}')
    with Wire(script("safemcp-filesystem"), "--policy", tmp_path / "policy.toml") as server:
        assert "may not write" in server.error("write_file", path="store/a", content="changed")
        server.ok("edit_file", path="store/a", edits=[{"oldText": "kept", "newText": "edited"}])


def test_links_that_say_nothing_of_their_targets(tmp_path):
    links = {".vscode/top": "..", "a/.idea/up": "..", ".config": "settings", "build/src": "../src", ".envrc": ".envrc"}
    build(tmp_path, links, ["settings/other", "src/main.c", "a/file"])
    with Root(Policy(write=[tmp_path], deny=["build"])) as root:
        for name in ("settings/other", "src/main.c", "a/file"):
            root.write_text(name, "changed")


@pytest.mark.parametrize("size", ["small", "large"])
def test_a_link_that_the_host_makes_later_is_found(tmp_path, monkeypatch, size):
    build(tmp_path, {}, ["rc"])
    if size == "large":
        monkeypatch.setattr(link_search, "_SMALL", 0)
        monkeypatch.setattr(link_search, "_LIFETIME", 0)
    with Root(tmp_path) as root:
        root.write_text("rc", "allowed")
        os.symlink("rc", tmp_path / ".zshrc")
        with pytest.raises(AccessDenied):
            root.write_text("rc", "refused")
        os.unlink(tmp_path / ".zshrc")
        root.write_text("rc", "allowed again")


def test_a_search_that_is_cut_short_says_so_once(tmp_path, monkeypatch, caplog):
    build(tmp_path, {}, ["a", "b", "c"])
    monkeypatch.setattr(link_search, "MAX_NAMES", 2)
    with Root(tmp_path) as root:
        root.write_text("a", "")
        root.write_text("b", "")
    assert ["first 2 names" in message for message in caplog.messages] == [True]
