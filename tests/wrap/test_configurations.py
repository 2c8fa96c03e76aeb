"""What wrap and unwrap do to a file. No server is started."""

import codecs
import json
import os
import shutil
import socket
import threading
import tomllib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import tomlkit
import yaml
from hypothesis import given
from hypothesis import strategies as st

from audit.test_client_files import COMMAND, SHAPES, TOKEN
from safemcp.audit.syntax._toml import load_toml
from safemcp.cli import main
from safemcp.wrap.clients._config_file import ConfigFile
from safemcp.wrap.clients._server import servers_in
from wire import script

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("version-1")
ADDRESSES = {"127.0.0.1": "127.0.0.1", "files.example.org": "10.0.0.5"}  # in place of DNS; the second is never dialled


class Person:
    def __init__(self, top, capsys):
        self.home, self.project, self.capsys = top / "home", top / "project", capsys

    def write(self, name, content):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def run(self, *argv, status=0):
        code = main(list(map(str, argv)))
        output = "".join(self.capsys.readouterr())
        assert code == status, output
        return output

    def wrap(self, entry, name="claude_desktop_config.json"):
        """The output, and the entry's flags but for its pin and PATH; None if the file is unchanged."""
        text = json.dumps({"mcpServers": {"s": entry}})
        path = self.write(name, text)
        output = self.run("wrap", path)
        if path.read_text() == text:
            return output, None
        args = json.loads(path.read_text())["mcpServers"]["s"]["args"]
        return output, " ".join(args[4 : args.index("--")]).partition("--env PATH=")[0].strip()


@pytest.fixture
def person(tmp_path, capsys, monkeypatch):
    for name in ("home", "project/data", "bin"):
        (tmp_path / name).mkdir(parents=True)
    for name in (COMMAND, "node", "mcp-server-git", "mcp-server-fetch", "server"):
        (tmp_path / "bin" / name).symlink_to(shutil.which("cat"))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    return Person(tmp_path, capsys)


def commands(path):
    file = ConfigFile.read(path)
    return [server.words for server in servers_in(file.parse(file.text))]


def round_trip(person, path):
    """Returns the wrapped bytes."""
    original, before = path.read_bytes(), commands(path)
    assert TOKEN not in person.run("wrap", path, "--dry-run")
    assert path.read_bytes() == original
    assert TOKEN not in person.run("wrap", path)
    wrapped = path.read_bytes()
    for old, new in zip(before, commands(path), strict=True):
        assert new[:4] == [script("safemcp"), "run", "--mcp", "--pin"]
        assert " ".join(new[new.index("--") + 1 :]) == " ".join(old)
    assert "already wrapped" in person.run("wrap", path)
    assert path.read_bytes() == wrapped
    assert not [file for file in person.home.rglob("*") if file.is_file() and TOKEN in file.read_text()]
    person.run("unwrap", path)
    assert path.read_bytes() == original
    return wrapped


@pytest.mark.parametrize(("file", "document", "entry"), SHAPES)
def test_each_clients_shape(person, file, document, entry):
    tree = json.loads(json.dumps(document(entry)).replace('"/"', f'"{person.project}/data"'))
    path = person.write(file, yaml.dump(tree) if file.endswith(".yaml") else json.dumps(tree, indent=2))
    wrapped = json.dumps(yaml.safe_load(round_trip(person, path)))
    assert f'"--write", "{person.project}/data", "--env", "GITHUB_TOKEN", "--env", "LEVEL"' in wrapped


LAYOUTS = {
    "comments.json": """// née
{"mcpServers": { /* 🦊 */
\t"a": {"command": "cat" /* c */, "args": [ // first
\t\t"--token", // why
\t\t"TOKEN",
\t],},
\t"b": {
\t\t"command": "c\\u0061t" // last
\t},
\t"c": {"args": [ ], "command": "cat", "env": {"A": "TOKEN"}},
\t"d": {"command":"cat --token TOKEN"}
}}
""",
    ".claude.json": '{"projects":{"/a":{"mcpServers":{"s":{"command":"cat"}}}},"mcpServers":{"s":{"command":"cat"}}}',
    ".codex/config.toml": """# née 🦊
notes = '''
[mcp_servers.unreal]
'''
[mcp_servers]
dotted.command = "cat"  # why
inline = { command = 'cat', env = { A = "TOKEN" } }
[mcp_servers."a.b"]
args = [
  # first
  '-u',
]
command = 'cat'
[mcp_servers.last]
command = "cat\"""",
    ".continue/config.yaml": """# née 🦊
shared: &shared
  A: TOKEN
mcpServers:
  - command: cat # why
    name: a
    env: *shared
  - name: b
    command: 'cat'
    args:
    # first
    - -u  # unbuffered
    - 8080
  - {name: c, command: cat}
  - name: d
    args: [-u]
    command: cat
""",
}
SAVINGS = {
    "plain": str.encode,
    "crlf-bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252", "replace"),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_files_as_people_write_and_save_them(person, name, saving):
    wrapped = round_trip(person, person.write(name, SAVINGS[saving](LAYOUTS[name].replace("TOKEN", TOKEN))))
    if saving == "crlf-bom":
        assert wrapped.startswith(codecs.BOM_UTF8)
        assert wrapped.count(b"\n") == wrapped.count(b"\r\n")
    if saving == "plain" and not name.endswith(".json"):
        assert (tomllib.loads if name.endswith(".toml") else yaml.safe_load)(wrapped.decode())
        assert wrapped.count(b"#") == LAYOUTS[name].count("#")


TEXTS = st.text("ab \"'\\\n#[]{},=.é", max_size=6)
TREES = st.recursive(
    TEXTS | st.integers() | st.booleans() | st.datetimes(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(TEXTS, TREES, max_size=3))
def test_the_span_of_each_toml_value_holds_that_value(tree):
    def check(node, value):
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                check(node.value[key], value[key])
        else:
            assert tomllib.loads(f"v = {text[slice(*node.span)]}")["v"] == value

    text = tomlkit.dumps(tree)
    check(load_toml(text)[0], tomllib.loads(text))


def test_unwrap_keeps_later_edits_even_after_a_client_rewrote_the_file(person):
    servers = {"a": {"command": "cat", "args": ["-u"]}, "b": {"command": "cat"}, "c": {"command": "cat"}}
    for name, dump in (("mcp.json", json.dumps), ("mcp.yaml", yaml.dump)):
        path = person.write(name, dump({"mcpServers": servers}))
        person.run("wrap", path)
        edited = yaml.safe_load(path.read_text())["mcpServers"]
        edited["renamed"] = edited.pop("a") | {"env": {"A": "1"}}
        edited["renamed"]["args"][2:2] = ["--allow-host", "example.org"]
        edited["b"]["args"][-1:] = ["tac", "-b"]
        edited["own"] = own = {"command": "safemcp", "args": ["run", "--mcp", "--pin", "/pin.json", "--", "cat"]}
        path.write_text(dump({"mcpServers": edited}))
        assert "own: skipped" in person.run("unwrap", path)
        after = yaml.safe_load(path.read_text())["mcpServers"]
        assert not after["c"].pop("args", [])
        assert after == {
            "renamed": {"command": "cat", "args": ["-u"], "env": {"A": "1"}},
            "b": {"command": "tac", "args": ["-b"]},
            "c": {"command": "cat"},
            "own": own,
        }


def test_the_stored_record_opens_and_unwrap_works_without_it(person):
    text = (STORED / "config.toml").read_text().replace("STATE", str(person.home))
    path = person.write("config.toml", text)
    assert "record is missing" in person.run("unwrap", path)
    assert path.read_text() == '[mcp_servers.notes]\ncommand = "cat" # why\nargs = []\n'
    shutil.copytree(STORED, person.home / "wrapped/notes-0123456789ab")
    person.run("unwrap", person.write("config.toml", text))
    assert path.read_text() == "[mcp_servers.notes]\ncommand = 'cat' # why\n"


def test_a_link_stays_a_link_and_its_target_keeps_its_mode_and_is_not_the_servers_to_write(person):
    entry = {"command": "server", "args": [str(person.project)]}
    target = person.write("dotfiles/cursor.json", json.dumps({"mcpServers": {"s": entry}}))
    target.chmod(0o640)
    link = person.home / "mcp.json"
    link.symlink_to(target)
    assert f'"--read-only", "{target}"'.encode() in round_trip(person, link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert os.listdir(target.parent) == [target.name]


def test_a_file_that_changes_meanwhile_is_left_to_its_writer(person, monkeypatch):
    path = person.write("data/mcp.json", '{"mcpServers": {"s": {"command": "cat"}}}')
    monkeypatch.setattr(os, "fsync", lambda fd: path.write_text("{}"))
    assert "changed meanwhile" in person.run("wrap", path, status=2)
    assert path.read_text() == "{}"
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"mcpServers": {\n"s" 1}}', "mcp.json:2: not valid JSON"), ("{}", "no MCP servers"), ("[]", "one object")],
)
def test_a_bad_file_is_named_and_left(person, content, cause):
    path = person.write("mcp.json", content)
    assert cause in person.run("wrap", path, status=2)
    assert path.read_text() == content


@pytest.mark.parametrize(
    ("entry", "flags"),
    [
        ({"command": "server", "args": ["--db", "@/data/new.db"]}, "--write @/data"),
        (
            {"command": "server", "args": ["sqlite:///@/data/a.db", "--config=@/.env"]},
            "--write @/data --read-only @/.env",
        ),
        ({"command": "server", "args": ["@/old.db"]}, "--write @/old.db"),
        ({"command": "server", "env": {"KEY_FILE": "@/.env"}}, "--read-only @/.env --env KEY_FILE"),
        ({"command": "node", "args": ["@/tool/dist/index.js"]}, "--read-only @/tool"),
        ({"command": "server", "args": ["data"], "cwd": "@"}, "--write @/data --read-only @"),
        ({"command": "server", "env": {"MEMORY_FILE_PATH": "@/data/m.json"}}, "--write @/data --env MEMORY_FILE_PATH"),
        ({"command": "server", "env": {"KEY_FILE": "@/data/key.json", "HOME": "/"}}, "--env KEY_FILE"),
        ({"command": "server", "envFile": "@/.env"}, "--env FROM_FILE"),
        ({"command": "server", "args": ["postgresql://me:pw@db.example.org/x"]}, "--allow-host db.example.org:5432"),
        ({"command": "server", "args": ["/etc", "~/.ssh", "@/missing", "--base-path", "/"]}, ""),
        ({"command": "mcp-server-git", "args": ["-r", "@"]}, "--write @ --allow-git-write"),
        ({"command": "mcp-server-fetch"}, "--allow-public-hosts"),
        ({"command": "sh", "args": ["-c", "cd @/tool && node dist/index.js"]}, "--read-only @/tool"),
    ],
)
def test_grants_come_from_the_entry_and_known_needs(person, entry, flags):
    person.write("tool/package.json", "{}")
    person.write("old.db", "")
    person.write(".env", "# a comment\nexport FROM_FILE=1\n")
    (person.home / ".ssh").mkdir()
    here = str(person.project)
    output, found = person.wrap(json.loads(json.dumps(entry).replace("@", here).replace(f"pw{here}", "pw@")))
    assert found == flags.replace("@", here)
    assert all(word in output for word in found.split())
    assert "pw@" not in output


@pytest.mark.parametrize("path", [".", "${workspaceFolder}"])
def test_a_projects_file_grants_that_project(person, path):
    _, flags = person.wrap({"command": "server", "args": [path]}, ".cursor/mcp.json")
    assert flags == f"--write {person.project}"


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        *(
            ({"command": "server", "args": [path]}, "confines too little")
            for path in ("/", "~", "${HOME}/", "~/notes.db", "~/..", "~/link")
        ),
        ({"command": "server", "args": ["."]}, "relative path"),
        ({"url": "https://example.org/mcp"}, "by URL"),
        ({"command": "docker", "args": ["run", "image"]}, "beyond the sandbox"),
        ({"command": "safemcp-git"}, "already confines"),
        ({"command": "not-installed"}, "not on this PATH"),
        ({"command": "server", "env": {"PYTHONPATH": "/srv"}}, "outside the sandbox"),
        ({"command": "server", "args": "-u"}, "not a list"),
    ],
)
def test_what_is_skipped_is_unchanged_and_says_why(person, entry, why):
    (person.home / "link").symlink_to(person.home)
    output, flags = person.wrap(entry)
    assert flags is None
    assert "s: skipped" in output
    assert why in output
    assert "NOT CONFINED by wrap (1 of 1): s." in output.splitlines()[-1]


def test_the_last_line_names_what_is_not_confined_each_time(person):
    servers = {"left": {"command": "absent"}, "taken": {"command": "server"}}
    path = person.write("mcp.json", json.dumps({"mcpServers": servers}))
    for flags in (["--dry-run"], [], []):
        assert "NOT CONFINED by wrap (1 of 2): left." in person.run("wrap", path, *flags).splitlines()[-1]
    assert "NOT CONFINED" not in person.wrap({"command": "server"})[0]


@pytest.mark.parametrize("command", ["./safemcp", "safemcp", "{project}/safemcp"])
def test_an_entry_that_only_looks_wrapped_is_not_called_so(person, command):
    person.write("safemcp", "#!/bin/sh\n").chmod(0o755)
    args = ["run", "--mcp", "--pin", "wrapped/s/pin.json", "--", "server"]
    output, flags = person.wrap({"command": command.format(project=person.project), "args": args}, ".mcp.json")
    assert flags is None
    assert "already wrapped" not in output and "NOT CONFINED" in output


def test_a_command_that_an_anchor_shares_is_skipped(person):
    text = "mcpServers:\n  a: &a {command: cat}\n  b: {<<: *a}\n"
    path = person.write("mcp.yaml", text)
    assert person.run("wrap", path).count("YAML anchor") == 2
    assert path.read_text() == text


def test_the_audit_finds_nothing_unconfined_afterwards(person):
    person.wrap({"command": COMMAND, "args": [f"{person.project}/data"]}, ".mcp.json")
    assert "unconfined-server" not in person.run("audit", person.project / ".mcp.json")


def test_the_registry_is_the_one_in_the_users_settings_without_its_password(person, monkeypatch):
    (person.home.parent / "bin/uvx").symlink_to(shutil.which("cat"))
    page = b'<a href="https://files.example.org/mcp.whl#sha256=0">mcp.whl</a>'
    person.write("mcp/index.html", page)
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, port, *_, **__: [(2, 1, 6, "", (ADDRESSES[name], port))])
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=person.project)) as index:
        threading.Thread(target=index.handle_request, daemon=True).start()
        place = f"127.0.0.1:{index.server_port}"
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:hunter2@{place}/")
        output, flags = person.wrap({"command": "uvx", "args": ["some-server"]})
    assert flags.startswith(f"--home {person.home}/.cache/safemcp/run/")
    assert flags.endswith(f"--env UV_DEFAULT_INDEX=http://{place}/ --allow-host {place} --allow-host files.example.org")
    assert "Add: --allow-host 10.0.0.5" in output
    assert "hunter2" not in output


def test_a_token_can_become_a_secret(person):
    entry = {"command": "server", "env": {"API_TOKEN": TOKEN, "LEVEL": "debug"}}
    path = person.write("claude_desktop_config.json", text := json.dumps({"mcpServers": {"s": entry}}))
    assert "put --secret API_TOKEN=HOST in place of" in person.run("wrap", path, "--dry-run")
    assert "has the variable OTHER" in person.run("wrap", path, "--secret", "OTHER=api.example.org", status=2)
    assert path.read_text() == text
    for _ in range(2):
        person.run("wrap", path, "--secret", "API_TOKEN=api.example.org/v1")
    [words] = commands(path)
    assert "--secret API_TOKEN=api.example.org/v1 --env LEVEL" in " ".join(words)
    person.run("unwrap", path)
    assert path.read_text() == text


@pytest.mark.parametrize(
    "name", ["PYTHONPYCACHEPREFIX", "PYTHONWARNINGS", "GCONV_PATH", "OPENSSL_CONF", "PYTHONUNBUFFERED"]
)
def test_no_variable_loads_code_into_safemcp_itself(person, name):
    output, flags = person.wrap({"command": "server", "env": {name: "1"}})
    assert flags == f"--env {name}" if name == "PYTHONUNBUFFERED" else "load code into safemcp" in output
