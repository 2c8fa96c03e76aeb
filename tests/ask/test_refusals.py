"""What cannot be asked for, and what the person is warned of. Hosts are only named here, never approved or reached."""

import json
import os

import pytest

import safemcp

pytestmark = pytest.mark.slow

POLICY = """
version = 1
write = ["code/project"]
read = ["code/project/docs"]
deny = ["private"]
[[rules]]
name = "no-vault"
deny = ["write"]
paths = ["~/vault"]
[[rules]]
name = "no-ads"
deny = ["connect"]
hosts = ["*.ads.example"]
"""


@pytest.fixture(scope="module")
def wire(shared_world):
    home = shared_world.home
    for name in ("code/project/docs", "code/other/.git", "private/inner", "vault", ".ssh", "keys", "scripts"):
        (home / name).mkdir(parents=True)
    (home / ".aws").symlink_to("keys")
    (home / "code/project/link").symlink_to(home / ".ssh")
    (home / "policy.toml").write_text(POLICY)
    os.mkfifo(home / "pipe")
    shared_world.env["PYTHONPATH"] = str(home / "scripts")
    flags = ["--ask", "--policy", home / "policy.toml", "--audit-log", home / "log"]
    with shared_world.wire("safemcp-shell", *flags) as wire:
        yield wire


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": "~/private"}, "--deny"),
        ({"path": "~/private/inner"}, "--deny"),
        ({"path": "~/vault", "write": True}, "no-vault"),
        ({"path": "~/.ssh"}, "credentials"),
        ({"path": "~/.ssh/absent"}, "credentials"),
        ({"path": "link"}, "credentials"),
        ({"path": "~/keys"}, "credentials"),
        ({"path": "../other/.git", "write": True}, "Git runs"),
        ({"path": "../other/.git"}, "Git runs"),
        ({"path": "docs", "write": True}, "keeps it read-only"),
        ({"path": "~/policy.toml"}, "own code, policy"),
        ({"path": "~/log"}, "own code, policy"),
        ({"path": os.path.dirname(safemcp.__file__), "write": True}, "own code"),
        ({"path": "~/scripts", "write": True}, "imports code"),
        ({"path": "~/.local/state/safemcp"}, "safemcp"),
        ({"path": "/"}, "cannot be granted"),
        ({"path": "/proc/sys"}, "cannot be granted"),
        ({"path": "/proc/absent"}, "cannot be granted"),
        ({"host": "x.ADS.example:8443"}, "no-ads"),
        ({"host": "*.x.ads.example"}, "no-ads"),
    ],
)
def test_it_cannot_be_asked_for(wire, shared_world, arguments, cause):
    text = wire.error("request_access", reason="r", **arguments)
    assert "cannot be asked for" in text and cause in text and "safemcp approve" not in text
    last = json.loads((shared_world.home / "log").read_text().splitlines()[-1])
    assert (last["event"], last["decision"]) == ("refusal", "deny") and last["resource"] in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either a host or a path"),
        ({"host": "a.example", "path": "~"}, "either a host or a path"),
        ({"host": "a.example", "write": True}, "only with a path"),
        ({"host": "https://a.example/x"}, "it is a URL"),
        ({"host": "*"}, "Give HOST"),
        ({"host": "<public>"}, "Give HOST"),
        ({"host": "!a.example"}, "Give HOST"),
        ({"path": "a\0b"}, "NUL"),
        ({"path": 5000 * "x"}, "at most 4096"),
    ],
)
def test_a_bad_request_is_explained(wire, arguments, cause):
    assert cause in wire.error("request_access", reason="r", **arguments)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (
            {"host": "*.Example.org"},
            "'*.example.org'\n  Server 'safemcp-shell', principal 'default'.\n  Caution: This is a wild",
        ),
        ({"host": "bücher.example"}, "international name"),
        ({"host": "localhost:5432"}, "service of this machine"),
        ({"path": "~"}, "whole home directory"),
        ({"path": "~/vault"}, "top-level directory"),
    ],
)
def test_the_person_is_warned(wire, shared_world, arguments, shown):
    id = shared_world.ask(wire, **arguments)
    assert shown in shared_world.safemcp("approve").stdout.partition(id)[2].partition("Its reason")[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": "~/absent"}, "No such file"),
        ({"path": "~/" + 300 * "x"}, "too long"),
        ({"path": "~/pipe"}, "a device or a pipe"),
        ({"path": "../other/note", "write": True}, "Only a directory"),
    ],
)
def test_only_the_person_learns_what_is_there(wire, shared_world, arguments, cause):
    texts = [wire.error("request_access", reason="r", **each) for each in (arguments, {"path": "../other"})]
    id, ordinary = map(shared_world.id_in, texts)
    assert texts[0].replace(id, "") == texts[1].replace(ordinary, "")
    policy = (shared_world.home / "policy.toml").read_text()
    done = shared_world.safemcp("approve", id, "--save")
    assert done.returncode == 1 and cause in done.stdout
    assert (shared_world.home / "policy.toml").read_text() == policy


@pytest.mark.anyio
async def test_the_model_hears_the_cause_once_the_person_allows_it(world, person):
    async with world.client("auto", person, "serve", world.project, "--ask") as client:
        result = await client.call_tool("request_access", {"path": "~/absent", "reason": "r"})
        assert "cannot be granted" in person.prompts[0]
        assert result.is_error and "No such file" in result.content[0].text


def test_the_shell_points_to_asking(wire):
    description = wire.tools()["run_command"]["description"]
    assert "request_access" in description and "Only the operator" not in description


def test_saving_needs_a_policy_file_and_a_grant_needs_the_log(world):
    log = world.home / "log"
    with world.wire("safemcp-filesystem", world.project, "--ask", "--audit-log", log) as wire:
        id = world.ask(wire, path=world.other)
        assert "no policy file" in world.safemcp("approve", id, "--save").stderr
        log.unlink()
        done = world.safemcp("approve", id)
        assert done.returncode == 1 and "audit log cannot be written" in done.stderr
        wire.error("read_text_file", path=str(world.other / "note"))


def test_a_saved_policy_file_in_the_workspace_stays_sealed(world, layers):
    policy = world.project / "policy.toml"
    policy.write_text('version = 1\nask = true\nwrite = ["."]\n')
    with world.wire("safemcp-shell", "--policy", policy, *layers) as wire:
        attempt = "echo '# mine' >> policy.toml; echo x > .safemcp-approval"
        handle = wire.call("start_command", command=f"read; {attempt}")["structuredContent"]["handle"]
        world.grant(wire, "--save", path=world.other)
        wire.ok("send_input", handle=handle, text="\n")
        assert wire.call("read_output", handle=handle, wait=30)["structuredContent"]["exit_code"] == 1
        assert wire.call("run_command", command=attempt)["structuredContent"]["exit_code"] == 1
    assert os.listdir(world.project) == ["policy.toml"] and "mine" not in policy.read_text()
    with world.wire("safemcp-filesystem", "--policy", policy) as wire:
        assert wire.ok("read_text_file", path=str(world.other / "note")) == "canary"
