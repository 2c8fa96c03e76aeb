"""Each client's file, key and shape of entry, as a search meets them."""

import json

import pytest
import yaml

from safemcp.audit.readers.clients._known_clients import CLIENTS, client_of

TOKEN = "ghp_" + "a1B2c3" * 6
COMMAND, ARGS, ENV = "mcp-shell", ["--root", "/"], {"GITHUB_TOKEN": TOKEN, "LEVEL": "debug"}
USUAL = {"command": COMMAND, "args": ARGS, "env": ENV}
OPENCODE = {"type": "local", "command": [COMMAND, *ARGS], "environment": ENV}
GOOSE = {"name": "s", "type": "stdio", "cmd": COMMAND, "args": ARGS, "envs": ENV}


def under(*keys):
    def document(entry):
        for key in reversed(keys):
            entry = [entry] if key is list else {key: entry}
        return entry

    return document


USUAL_FILES = (
    ".gemini/settings.json",
    ".qwen/settings.json",
    ".roo/mcp.json",
    ".kilocode/mcp.json",
    ".kiro/settings/mcp.json",
    ".amazonq/default.json",
    ".junie/mcp/mcp.json",
    ".copilot/mcp-config.json",
    ".codeium/windsurf/mcp_config.json",
    "settings/cline_mcp_settings.json",
    "any-other-name.json",
)
SHAPES = [
    *((file, under("mcpServers", "s"), USUAL) for file in USUAL_FILES),
    (".zed/settings.json", under("context_servers", "s"), USUAL),
    (".zed/settings.json", under("context_servers", "s"), {"command": {"path": COMMAND, "args": ARGS, "env": ENV}}),
    ("opencode.json", under("mcp", "s"), OPENCODE),
    ("opencode.jsonc", under("mcp", "servers", "s"), OPENCODE),
    ("renamed.json", under("mcp", "s"), OPENCODE),
    (".crush.json", under("mcp", "s"), USUAL | {"type": "stdio"}),
    (".amp/settings.json", under("amp.mcpServers", "s"), USUAL),
    (".vscode/settings.json", under("amp.mcpServers", "s"), USUAL),
    (".config/goose/config.yaml", under("extensions", "s"), GOOSE),
    ("recipe.yaml", under("extensions", list), GOOSE),
    (".continue/mcpServers/s.yaml", under("mcpServers", list), USUAL | {"name": "s"}),
    (
        ".continue/config.json",
        under("experimental", "modelContextProtocolServers", list),
        {"name": "s", "transport": USUAL | {"type": "stdio"}},
    ),
]


def written(file, document):
    return {file: yaml.dump(document) if file.endswith(".yaml") else json.dumps(document)}


def suggested(report):
    (fix,) = (item["fix"] for item in report["findings"] if item["rule"] == "unconfined-server")
    return json.loads(fix.partition("Use this entry: ")[2])


@pytest.mark.parametrize(("file", "document", "entry"), SHAPES)
def test_a_server_is_audited_and_its_replacement_is_clean(audit, file, document, entry):
    report = audit(written(file, document(entry)))
    assert report["rules"] == "broad-root high, inline-secret high, open-egress medium, unconfined-server high"
    assert {item["subject"] for item in report["findings"]} == {"s"}
    assert TOKEN not in json.dumps(report)
    mended = audit(written(file, document(suggested(report))))
    assert (mended["status"], mended["rules"], mended["notes"]) == (0, "", [])


def test_a_replacement_has_the_clients_own_shape(audit):
    entry = suggested(audit(written("opencode.json", {"mcp": {"s": OPENCODE}}), "opencode.json"))
    assert (entry.keys(), entry["command"][:2]) == ({"type", "command", "environment"}, ["safemcp", "run"])
    assert entry["environment"] == {"GITHUB_TOKEN": "{env:GITHUB_TOKEN}", "LEVEL": "debug"}
    entry = suggested(audit(written("config.yaml", {"extensions": {"s": GOOSE}}), "config.yaml"))
    assert (entry["cmd"], entry["envs"], entry["env_keys"]) == ("safemcp", {"LEVEL": "debug"}, ["GITHUB_TOKEN"])


@pytest.mark.parametrize(
    ("file", "document", "rules", "notes"),
    [
        ("opencode.json", {"mcp": {"s": {"command": ["tool"], "enabled": False}}}, "", 0),
        ("opencode.json", {"mcp": {"s": {"enabled": True}}}, "", 1),
        (
            "opencode.json",
            {"mcp": {"s": {"command": ["x", "{env:HOME}"]}}},
            "broad-root high, unconfined-server medium",
            0,
        ),
        ("opencode.json", {"mcp": {"s": {"url": "https://example.com", "headers": {"Cookie": "{file:c}"}}}}, "", 0),
        (".roo/mcp.json", {"mcpServers": {"s": {"command": "tool", "disabled": True}}}, "", 0),
        (".mcp.json", {"mcpServers": {"s": {"command": "tool", "disabled": True}}}, "unconfined-server medium", 0),
        (".zed/settings.json", {"context_servers": {"s": {"settings": {"token": TOKEN}}}}, "inline-secret high", 1),
        (".zed/settings.json", {"tab_size": 2}, "", 0),
        (".continue/config.yaml", {"mcpServers": [{"uses": "hub/s", "with": {"T": TOKEN}}]}, "inline-secret high", 1),
        (
            "goose/config.yaml",
            {"extensions": {"s": {"type": "sse", "uri": f"https://x?k={TOKEN}"}}},
            "inline-secret high",
            0,
        ),
    ],
)
def test_entries_that_start_nothing_or_refer_to_something_else(audit, file, document, rules, notes):
    report = audit(written(file, document))
    assert (report["rules"], len(report["notes"]), report["not_audited"]) == (rules, notes, [])


@pytest.mark.parametrize(
    "file", [glob.replace("*", "s.json" if glob[-1] == "*" else "") for c in CLIENTS for glob in c.files]
)
def test_a_clients_file_that_does_not_parse_is_not_passed_over(audit, tmp_path, file):
    assert client_of(tmp_path / file)
    assert [item["file"] for item in audit({file: "{[", "Dockerfile": "FROM x"})["not_audited"]] == [file]


@pytest.mark.parametrize(
    "document",
    [
        {"mcp": {"enabled": True, "transport": {"type": "stdio"}}},
        {"extensions": {"lint": {"cmd": "ruff"}}},
        {"mcpServers": ["./servers.json"]},
        {"servers": [{"url": "https://example.com"}]},
        {"include": ["src"]},
    ],
)
def test_other_programs_use_the_same_keys(audit, document):
    (problem,) = audit(written("settings.json", document))["not_audited"]
    assert "no deployment" in problem["reason"]


@pytest.mark.parametrize(
    ("package", "env", "advice"),
    [
        ("server-github", {"GITHUB_TOKEN": TOKEN}, '"--secret", "GITHUB_TOKEN=api.github.com"'),
        ("server-github", {"GITHUB_TOKEN": TOKEN, "URL": "https://git.example.org"}, "--secret GITHUB_TOKEN=HOST in"),
        ("server-github", {"OTHER_API_KEY": "${KEY}"}, "--secret OTHER_API_KEY=HOST in"),
        (f"tool --api-key {TOKEN}", {}, "--secret NAME=HOST"),
        ("tool", {"DB_PASSWORD": TOKEN, "TOKEN": "/run/token"}, None),
    ],
)
def test_a_secret_is_suggested_for_a_token(audit, package, env, advice):
    entry = {"command": "npx", "args": package.split(), "env": env}
    report = audit(written(".mcp.json", {"mcpServers": {"s": entry}}))
    (fix,) = (item["fix"] for item in report["findings"] if item["rule"] == "unconfined-server")
    assert advice in fix if advice else "--secret" not in fix
    mended = audit(written(".mcp.json", {"mcpServers": {"s": suggested(report)}}))
    assert "inline-secret" not in mended["rules"]
