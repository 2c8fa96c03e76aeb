import json
import os

import pytest

from safemcp.cli import main


@pytest.fixture
def config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda *args: (main(["config", *args]), *capsys.readouterr())


@pytest.mark.parametrize(
    ("client", "key", "file"),
    [
        ("claude", "mcpServers", "claude_desktop_config.json"),
        ("claude-code", "mcpServers", ".mcp.json"),
        ("cursor", "mcpServers", ".cursor/mcp.json"),
        ("vscode", "servers", ".vscode/mcp.json"),
    ],
)
def test_one_client_gets_pure_json(config, tmp_path, client, key, file):
    (tmp_path / 'my "café" $x').mkdir()
    status, out, err = config("filesystem", "--client", client, 'my "café" $x', "~")
    entry = json.loads(out)[key]["filesystem"]
    assert (status, entry["args"]) == (0, [str(tmp_path / 'my "café" $x'), str(tmp_path)])
    assert os.path.isabs(entry["command"]) and os.access(entry["command"], os.X_OK)
    assert os.path.basename(entry["command"]) == "safemcp-filesystem"
    assert file in err


def test_server_flags_pass_through_with_absolute_paths(config, tmp_path):
    _, out, _ = config("--client", "cursor", ".", "--", "--read-only", "docs", "--deny", ".env*", "--write=~/out")
    expected = [str(tmp_path), "--read-only", f"{tmp_path}/docs", "--deny", ".env*", f"--write={tmp_path}/out"]
    assert json.loads(out)["mcpServers"]["filesystem"]["args"] == expected


def test_every_client_is_listed_by_default(config):
    status, out, err = config()
    sections = [section.split("\n", 1) for section in out.split("\n\n")]
    titles = [heading.split(":")[0] for heading, body in sections if json.loads(body)]
    assert (status, titles) == (0, ["# Claude Desktop", "# Claude Code", "# Cursor", "# VS Code"])
    assert "roots" in err


@pytest.mark.parametrize(
    ("word", "message"), [("no/such", "is not a directory"), ("", "is not a directory"), ("filesytem", "'filesystem'?")]
)
def test_a_wrong_word_is_explained(config, word, message):
    status, out, err = config(word)
    assert (status, out) == (2, "")
    assert message in err


def test_the_shell_server_needs_a_directory(config, tmp_path):
    _, out, _ = config("shell", "--client", "claude", ".", "--", "--allow-host", "example.org")
    entry = json.loads(out)["mcpServers"]["shell"]
    assert os.path.basename(entry["command"]) == "safemcp-shell"
    assert entry["args"] == [str(tmp_path), "--allow-host", "example.org"]
    status, out, err = config("shell")
    assert (status, out) == (2, "")
    assert "needs a directory" in err


def test_the_git_server_takes_repositories(config, tmp_path):
    _, out, _ = config("git", "--client", "claude", ".", "--", "--read-only", "-r", "other", "--token-file", "~/t")
    entry = json.loads(out)["mcpServers"]["git"]
    assert os.path.basename(entry["command"]) == "safemcp-git"
    expected = ["-r", str(tmp_path), "--read-only", "-r", f"{tmp_path}/other", "--token-file", f"{tmp_path}/t"]
    assert entry["args"] == expected


def test_serve_is_a_subcommand_and_needs_a_directory(config, tmp_path):
    _, out, _ = config("serve", "--client", "claude", ".", "--", "--home", "~/kept", "--all-tools")
    entry = json.loads(out)["mcpServers"]["safemcp"]
    assert os.path.basename(entry["command"]) == "safemcp"
    assert entry["args"] == ["serve", str(tmp_path), "--home", f"{tmp_path}/kept", "--all-tools"]
    status, out, err = config("serve")
    assert (status, out) == (2, "")
    assert "safemcp config serve DIR" in err


def test_a_directory_named_serve_is_still_a_directory(config, tmp_path):
    (tmp_path / "serve").mkdir()
    _, out, err = config("serve", "--client", "claude")
    assert json.loads(out)["mcpServers"]["filesystem"]["args"] == [f"{tmp_path}/serve"]
    assert "safemcp serve" in err
