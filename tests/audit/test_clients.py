"""Client configurations, dev containers and policy files, through the command."""

import json
import tomllib

import pytest

import wire
from safemcp.cli import main
from safemcp.cli._run import parse_command_line

FILESYSTEM = "@modelcontextprotocol/server-filesystem"
TOKEN = "ghp_" + "a1B2c3" * 6
FILES = {
    "claude_desktop_config.json": lambda servers: {"mcpServers": servers},
    ".mcp.json": lambda servers: {"mcpServers": servers},
    ".claude.json": lambda servers: {"projects": {"/srv/app": {"mcpServers": servers}}},
    ".cursor/mcp.json": lambda servers: {"mcpServers": servers},
    ".vscode/mcp.json": lambda servers: {"servers": servers},
    ".vscode/settings.json": lambda servers: {"mcp": {"servers": servers}},
    ".codex/config.toml": lambda servers: {"mcp_servers": servers},
}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    for name in ("npm_config_registry", "NPM_CONFIG_REGISTRY", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def audit(tmp_path, capsys):
    def run(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if not isinstance(content, str):
            lines = "".join(f"{key} = {toml(value)}\n" for key, value in content.items())
            content = lines if name.endswith(".toml") else json.dumps(content, indent=1)
        path.write_text(content)
        status = main(["audit", "--format", "json", str(path)])
        out, err = capsys.readouterr()
        run.output = out + err
        return status, json.loads(out)["findings"]

    return run


@pytest.fixture
def server(audit):
    def run(command, *args, file=".mcp.json", **fields):
        return audit(file, FILES[file]({"s": {"command": command, "args": list(args), **fields}}))

    return run


def rules(findings):
    return {finding["rule"] for finding in findings}


def suggested(findings, file=".mcp.json"):
    (fix,) = (finding["fix"] for finding in findings if finding["rule"] == "unconfined-server")
    text = fix.partition("Use this entry: ")[2]
    return tomllib.loads(f"entry = {text}")["entry"] if file.endswith(".toml") else json.loads(text)


@pytest.mark.parametrize("file", FILES)
def test_the_suggested_entry_has_no_secret_audits_clean_and_parses(server, audit, file):
    env = {"GITHUB_TOKEN": TOKEN, "ODD": "f00dfeed" * 4, "MY_KEY": "swordfish", "API": "https://git.example.com/v3"}
    args = ["-y", "@scope/server-github", "--password", "hunter-two", "postgres://me:opensesame@db.example.com/x"]
    status, findings = server("npx", *args, env=env, file=file)
    assert (status, rules(findings)) == (1, {"unconfined-server", "inline-secret"})
    assert not [each for each in (TOKEN, "f00dfeed", "swordfish", "hunter-two", "opensesame") if each in audit.output]
    entry = suggested(findings, file)
    assert audit(file, FILES[file]({"s": entry})) == (0, [])
    policy, command, *_ = parse_command_line("safemcp run", entry["args"][1:])
    assert command[:3] == ["npx", "-y", "@scope/server-github"]
    assert set(policy.commands.env) == set(env) == {*entry["env"], *entry.get("env_vars", ())}
    assert set(policy.hosts) == {"npm-registry.invalid", "api.github.com", "git.example.com", "db.example.com:5432"}


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["npx", "-y", FILESYSTEM, "/srv/a", "/srv/b"], ["safemcp-filesystem", "/srv/a", "/srv/b"]),
        (["cmd", "/c", "NPX.CMD", f"{FILESYSTEM}@0.6.2", "C:\\Users\\me"], ["safemcp-filesystem", "/path/to/project"]),
        (["uvx", "mcp-server-git==0.6.2", "--repository=/srv/a"], ["safemcp-git", "-r", "/srv/a"]),
        (["python3", "-m", "mcp_server_git", "-r", "/srv/a"], ["safemcp-git", "-r", "/srv/a"]),
        (
            ["node", "/opt/x/dist/index.js", "--db", "/srv/a/notes.db"],
            [
                "safemcp",
                "run",
                "--write",
                "/srv/a",
                "--read-only",
                "/opt/x",
                "--",
                "node",
                "/opt/x/dist/index.js",
                "--db",
                "/srv/a/notes.db",
            ],
        ),
        (
            ["tool", "--root=/"],
            ["safemcp", "run", "--write", "/path/to/project", "--", "tool", "--root=/path/to/project"],
        ),
    ],
)
def test_replacements(server, argv, expected):
    entry = suggested(server(*argv)[1])
    assert [entry["command"], *entry["args"]] == expected
    assert server(*expected) == (0, [])


@pytest.mark.parametrize(
    "words",
    [
        ["--key", "swordfish"],
        ["--header", "X-Key: swordfish"],
        ["--config", '{"pw": "swordfish"}'],
        ["https://example.com/mcp?key=swordfish"],
        ["https://swordfish@example.com"],
        ["mysql://me:swordfish/1@db/x"],
        ["me:swordfish@tcp(db:3306)/x"],
        ["Server=a;Pwd=swordfish"],
        ["https://swordfish1234567890.example.com"],
    ],
)
def test_what_only_might_be_a_secret_is_withheld_too(server, audit, words):
    kept = ["mcp-auth==1.2", "--header", "Authorization: Bearer ${T}", "--key-file", "./k", "--level", "debug"]
    _, findings = server("uvx", *kept, *words, env={"SETTING": " ".join(words)})
    assert "swordfish" not in audit.output
    assert " ".join(kept) in " ".join(suggested(findings)["args"])


def test_a_secret_in_a_script_is_reported_once(server, audit):
    _, findings = server("sh", "-c", "tool --token swordfish")
    assert sorted(each["rule"] for each in findings) == ["inline-secret", "unconfined-server"]
    assert "swordfish" not in audit.output


@pytest.mark.parametrize(
    "argv", [["uv", "--directory", "/srv/a", "run", "s.py"], ["sh", "-c", "cd /srv/a && node s.js"]]
)
def test_a_relative_script_grants_its_own_directory_and_not_the_clients(server, argv):
    args = suggested(server(*argv)[1])["args"]
    assert args[1:3] == ["--write", "/srv/a"]
    assert "." not in args


def test_git_needs_a_repository_where_the_client_has_no_project(server):
    assert suggested(server("uvx", "mcp-server-git", file="claude_desktop_config.json")[1])["args"][0] == "-r"


def test_a_policy_that_is_not_followed_gets_a_note(server, audit):
    assert server("safemcp-shell", "--policy", "p.toml") == (0, [])
    assert "p.toml" in json.loads(audit.output)["notes"][0]["message"]


@pytest.mark.slow
def test_a_suggested_entry_really_serves(server, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a.txt").write_text("hello")
    entry = suggested(server("npx", "-y", FILESYSTEM, str(project))[1])
    with wire.Wire(wire.script(entry["command"]), *entry["args"]) as client:
        assert "hello" in client.ok("read_text_file", path=str(project / "a.txt"))


def test_the_registry_comes_from_the_users_settings_without_its_password(server, audit, tmp_path):
    (tmp_path / "home/.npmrc").write_text("registry = https://me:opensesame@mirror.example.com/npm/\r\n")
    policy, *_ = parse_command_line("safemcp run", suggested(server("npx", "-y", "thing")[1])["args"][1:])
    assert policy.hosts == ("mirror.example.com",)
    assert policy.commands.env == ("npm_config_registry=https://mirror.example.com/npm/",)
    assert "opensesame" not in audit.output


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        (f"npx -y {FILESYSTEM} /home/me/project", 0, "unconfined-server"),
        *((f"npx {FILESYSTEM} {root}", 1, "unconfined-server broad-root") for root in ("/", "~", "${userHome}")),
        (f"npx {FILESYSTEM} ${{DIR:-/Users/me/}}", 1, "unconfined-server broad-root"),
        ("tool --base-path /", 0, "unconfined-server"),
        ("uvx mcp-server-fetch", 0, "unconfined-server open-egress"),
        ("uvx mcp-shell-server", 1, "unconfined-server open-egress"),
        ("safemcp-shell /srv/a --deny / --allow-host example.com", 0, ""),
        ("uvx --from ./toolkit safemcp-git -r /srv/a", 0, ""),
        ("safemcp serve /srv/a --allow-host example.com", 0, ""),
        ("safemcp serve /srv/a --without broker", 0, "unconfined-server"),
        ("safemcp serve --all-tools /", 1, "broad-root"),
        ("safemcp serve /srv/a --without landlock", 1, "unconfined-server"),
        ("uvx safemcp run -- x", 0, "unconfined-server"),
        ("node x.js safemcp-filesystem", 0, "unconfined-server"),
        (f"safemcp run /srv/a -- npx {FILESYSTEM} / --without landlock", 0, ""),
        (f"safemcp run /srv/a -- npx {FILESYSTEM}@0.6.2", 1, "vulnerable-package"),
        ("safemcp-filesystem /srv/a --without landlock", 1, "unconfined-server"),
        ("python -m safemcp run --without=seccomp -- x", 1, "unconfined-server"),
        ("safemcp-shell /srv/a --without namespaces", 0, "unconfined-server"),
        ("safemcp-git --read-only --without landlock", 1, "unconfined-server"),
        ("safemcp-filesystem /srv/a --unprotect **", 1, "unconfined-server"),
        ("safemcp-filesystem --read-only /", 1, "broad-root"),
        ("safemcp-shell /srv/a --allow-host *.workers.dev", 0, "open-egress"),
        ("safemcp-shell --allow-public-hosts / --publish 3000", 1, "open-egress broad-root"),
        ("docker run -i --rm -u 1000 --network none image /", 0, ""),
        ("docker run -u 1000 --network none image safemcp-filesystem / --without landlock", 1, "unconfined-server"),
        ("docker run -u 1000 --network none --privileged image", 1, "privileged"),
        ("docker run -u 1000 --network none -v ${HOME}:/h image", 1, "host-mount broad-root"),
        ("docker exec -i box server", 0, "unconfined-server"),
    ],
)
def test_entries(server, line, status, expected):
    words = line.split()
    for argv in (words, ["sh", "-c", f"cd /srv && exec {line}"], [line]):
        got, findings = server(*argv)
        assert (got, rules(findings)) == (status, set(expected.split())), argv


def test_lines_comments_and_remote_servers(audit):
    text = f"""\ufeff{{ // mine\r
      "servers": {{\r
        "fine": {{"type": "http", "url": "https://example.com", "headers": {{"Authorization": "Bearer ${{input:t}}"}}}},
        "leaky": {{"url": "https://example.com", "headers": {{"Authorization": "Bearer {TOKEN}"}}}},
        "box": {{"command": "docker", "args": ["run", "-u", "1", "--network=none",
           "--privileged",
           "image",]}},
    }}}}"""
    _, findings = audit(".vscode/mcp.json", text)
    assert {(each["rule"], each["line"]) for each in findings} == {("inline-secret", 4), ("privileged", 6)}
    assert TOKEN not in audit.output


def test_a_disabled_server_keeps_only_its_secrets(server):
    _, findings = server("mcp-shell", "/", enabled=False, env={"T": TOKEN}, file=".codex/config.toml")
    assert rules(findings) == {"inline-secret"}


@pytest.mark.parametrize("content", ["[1]", {"mcpServers": [1]}, {"mcpServers": {"s": {}}}, {"MCPServers": {}}])
def test_a_malformed_configuration_is_not_clean(audit, content):
    assert audit(".mcp.json", content)[0] == 2


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"privileged": True}, "privileged"),
        ({"features": {"example.com/features/docker-in-docker:2": {}}}, "privileged"),
        ({"features": {"example.com/features/docker-outside-of-docker:1": {}}}, "runtime-socket"),
        ({"runArgs": ["--init", "--pid", "host"]}, "host-namespace"),
        ({"capAdd": ["sys_admin"]}, "capability"),
        ({"securityOpt": ["apparmor=unconfined"]}, "unconfined-profile"),
        ({"mounts": ["source=${localEnv:HOME}${localEnv:USERPROFILE},target=/h,type=bind"]}, "host-mount"),
        ({"mounts": [{"source": "/var/run/docker.sock", "target": "/s", "type": "bind"}]}, "runtime-socket"),
        ({"remoteEnv": {"GH": TOKEN}}, "inline-secret"),
        ({"postCreateCommand": {"a": ["pip", "install", "langflow==1.2.0"]}}, "vulnerable-package"),
    ],
)
def test_dev_containers(audit, fields, rule):
    ordinary = {
        "image": "python:3",
        "remoteUser": "vscode",
        "workspaceMount": "source=${localWorkspaceFolder},target=/w,type=bind,consistency=cached",
        "mounts": ["source=${localWorkspaceFolderBasename}-modules,target=/w/node_modules,type=volume"],
        "remoteEnv": {"GH_TOKEN": "${localEnv:GH_TOKEN}"},
    }
    assert audit(".devcontainer/devcontainer.json", ordinary)[0] == 0
    status, findings = audit(".devcontainer/devcontainer.json", ordinary | fields)
    assert status == 1
    assert rule in rules(findings)


@pytest.mark.parametrize(
    ("name", "text", "status", "expected"),
    [
        ("p.toml", 'write = ["/srv/not-on-this-machine"]\nhosts = ["*.example.com"]', 0, set()),
        ("p.toml", 'write = ["~"]', 1, {("broad-root", 2)}),
        ("policy", 'write = ["~"]', 1, {("broad-root", 2)}),
        ("home/p.toml", 'write = ["."]', 1, {("broad-root", 2)}),
        ("p.toml", '[principals.a]\nread = ["/"]', 1, {("broad-root", 3)}),
        ("p.toml", 'without = ["landlock"]', 1, {("unconfined-server", 2)}),
        ("p.toml", 'hosts = ["*.Amazonaws.com:443"]', 0, {("open-egress", 2)}),
        ("p.toml", "public_hosts = true\n[principals.a]\npublic_hosts = false", 0, {("open-egress", 2)}),
        ("p.toml", f'upstream_proxy = "me:{TOKEN}@proxy.test:3128"', 1, {("inline-secret", 2)}),
        (
            "p.toml",
            f'[commands]\ngit_write = true\nenv = ["A={TOKEN}"]',
            1,
            {("unconfined-server", 3), ("inline-secret", 4)},
        ),
        ("p.toml", f'[principals.a]\ntokens = ["{TOKEN}"]', 2, {("inline-secret", 3)}),
        ("p.toml", 'read = ["/srv"]\nwrit = ["/"]', 2, set()),
    ],
)
def test_policy_files(audit, name, text, status, expected):
    got, findings = audit(name, f"version = 1\n{text}\n")
    assert (got, {(each["rule"], each["line"]) for each in findings}) == (status, expected)
    assert TOKEN not in audit.output
