"""One policy file, and the same answer from `safemcp why`, `Root`, the filesystem server and commands."""

import json
import subprocess
import sys

import pytest

import loopback
from safemcp import AccessDenied, ConfinementError, Policy, Root, Sandbox
from safemcp.cli import main
from wire import Wire, script

POLICY = """
version = 1
read = ["docs"]
write = ["."]
deny = ["*.key"]
hosts = ["*.example.com"]
[principals.ada]
[principals.bob]
[principals.eve]
write = ["eve"]
tools = ["read_*"]
[[rules]]
name = "private"
deny = ["read", "write"]
principals = ["bob"]
paths = ["hr"]
[[rules]]
name = "frozen"
deny = ["write"]
tools = ["write_*", "run"]
paths = ["frozen"]
[[rules]]
name = "records"
deny = ["delete"]
tools = ["delete_path", "move_file"]
paths = ["*.log"]
[[rules]]
name = "no admin"
deny = ["connect"]
hosts = ["admin.example.com"]
[[rules]]
name = "no commands"
deny = ["execute"]
principals = ["ada"]
"""
FILES = ["a", "b", "x.key", "docs/a", "hr/pay", "frozen/a", "logs/a.log", "eve/a", "../outside"]
TOOLS = {"read": "read_text_file", "write": "write_file", "delete": "delete_path"}
# The principal, the effect, the path, and the rule that denies it.
CASES = [
    ("bob", "read", "a", None),
    ("bob", "write", "a", None),
    ("bob", "delete", "b", None),
    ("bob", "read", "../outside", "default deny"),
    ("bob", "write", "../outside", "default deny"),
    ("bob", "delete", "../outside", "default deny"),
    ("bob", "read", "x.key", "deny *.key"),
    ("bob", "read", "docs/a", None),
    ("bob", "write", "docs/a", "read "),
    ("bob", "read", "hr/pay", "rule private"),
    ("bob", "read", "link", "rule private"),
    ("bob", "write", "hr/new", "rule private"),
    ("bob", "delete", "hr/pay", "rule private"),
    ("ada", "read", "hr/pay", None),
    ("ada", "write", "hr/new", None),
    ("bob", "read", "frozen/a", None),
    ("bob", "write", "frozen/a", "rule frozen"),
    ("bob", "delete", "frozen/a", None),
    ("bob", "write", "logs/a.log", None),
    ("bob", "delete", "logs/a.log", "rule records"),
    ("bob", "delete", "logs", "rule records"),
    ("ada", "write", "policy.toml", "sealed"),
    ("ada", "delete", "policy.toml", "sealed"),
    ("ada", "write", ".mcp.json", "built-in protected"),
    ("eve", "read", "a", None),
    ("eve", "read", "../a", "default deny"),
    ("eve", "write", "a", "not in tools"),
]


def fill(top):
    for name in FILES:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("canary")
    (top / "policy.toml").write_text(POLICY)
    if not (top / "link").is_symlink():
        (top / "link").symlink_to("hr/pay")
    return top


def contents(top):
    return {path: path.read_bytes() for path in top.parent.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("decision") / "top")


@pytest.fixture(scope="module")
def servers(top):
    command = script("safemcp-filesystem"), "--policy", top / "policy.toml", "--principal"
    with Wire(*command, "ada") as ada, Wire(*command, "bob") as bob, Wire(*command, "eve") as eve:
        yield {"ada": ada, "bob": bob, "eve": eve}


@pytest.fixture
def why(top, capsys):
    def why(principal, tool, effect, resource):
        flags = ["--principal", principal, "--tool", tool, "--effect", effect, "--json", resource]
        status = main(["why", "--policy", str(top / "policy.toml"), *flags])
        answer = json.loads(capsys.readouterr().out)
        assert status == ["allow", "deny"].index(answer["decision"])
        return answer["rule"] if status else None

    return why


@pytest.mark.slow
@pytest.mark.parametrize(("principal", "effect", "path", "rule"), CASES)
def test_why_root_and_the_server_agree(top, servers, why, principal, effect, path, rule):
    before, tool = contents(fill(top)), TOOLS[effect]
    if path == "../outside":  # the filesystem server would try it from the other grant too
        path = str(top.parent / "outside")
    answer = why(principal, tool, effect, path)
    assert answer.startswith(rule) if rule else answer is None
    more = {"write": {"content": "by the server"}, "delete": {"recursive": True}}.get(effect, {})
    if rule:
        assert "Access denied" in servers[principal].error(tool, path=path, **more)
    else:
        servers[principal].ok(tool, path=path, **more)
    assert (contents(top) == before) == (bool(rule) or effect == "read")

    fill(top)
    policy, refused = Policy.load(top / "policy.toml").for_principal(principal), None
    with Root(policy.for_tool(tool)) as root:
        try:
            policy.check_tool(tool)
            {
                "read": lambda: root.read_text(path),
                "write": lambda: root.write_text(path, "by Root"),
                "delete": lambda: root.remove(path, recursive=True),
            }[effect]()
        except AccessDenied as denial:
            refused = denial.rule
    assert refused == answer


@pytest.mark.slow
def test_listings_leave_out_what_the_principal_may_not_read(top, servers):
    fill(top)
    for tool, arguments in {
        "list_directory": {},
        "list_directory_with_sizes": {},
        "directory_tree": {},
        "search_files": {"pattern": "**/*"},
        "search_content": {"pattern": "canary"},
    }.items():
        ada, bob = (servers[name].ok(tool, path=".", **arguments).replace(str(top), "") for name in ("ada", "bob"))
        assert ("hr" in ada, "hr" in bob, "frozen" in bob, "x.key" in ada) == (True, False, True, False), tool
    assert all(name.startswith("read_") for name in servers["eve"].tools())


@pytest.mark.slow
def test_a_move_or_a_copy_does_not_get_around_a_rule(top, servers):
    before = contents(fill(top))
    assert "rule records" in servers["bob"].error("move_file", source="logs", destination="moved")
    assert "rule private" in servers["bob"].error("copy_file", source="hr", destination="copied")
    assert contents(top) == before


def test_why_for_hosts_and_commands(top, why, capsys):
    assert why("bob", "fetch", "connect", "API.example.com.") is None
    assert why("bob", "fetch", "connect", "admin.example.com") == "rule no admin"
    assert why("bob", "fetch", "connect", "api.example.com:22") == "default deny"
    assert why("bob", "run", "execute", ".") is None
    assert why("ada", "run", "execute", ".") == "rule no commands"
    start = ["why", "--policy", str(top / "policy.toml"), "--principal", "bob", "--effect"]
    assert main([*start, "write", "new/file"]) == 0
    assert capsys.readouterr().out == f"allow: write {top}/new/file\nrule: write {top}\n"
    assert main([*start, "connect", "a b"]) == 2
    assert "is not a host" in capsys.readouterr().err


@pytest.mark.slow
def test_commands_meet_the_same_rules(tmp_path):
    top = fill(tmp_path / "top")
    acts = ["cat hr/pay", "cat x.key", "cat ../outside", "echo >frozen/a", "rm frozen/a", "mv frozen f", "echo >docs/a"]
    acts += ["echo >>policy.toml", "mv policy.toml p"]
    control = fill(tmp_path / "control/top")
    for act in acts:
        subprocess.run(["sh", "-c", act], cwd=control, check=True, capture_output=True)
    before = contents(top)
    with Sandbox(Policy.load(top / "policy.toml").for_principal("bob").for_tool("run")) as sandbox:
        assert sandbox.run(["cat", "frozen/a"]).stdout == b"canary"
        for act in acts:
            result = sandbox.run(["sh", "-c", act])
            assert (bool(result.exit_code), result.stdout) == (True, b""), act
    assert contents(top) == before


def load(tmp_path, without, text):
    (tmp_path / "work").mkdir(exist_ok=True)
    (tmp_path / "work/a").write_text("canary")
    (tmp_path / "policy.toml").write_text(f'version = 1\nwrite = ["work"]\nwithout = {without}\n{text}')
    return Policy.load(tmp_path / "policy.toml")


both_columns = pytest.mark.parametrize("without", [[], ["namespaces"]], ids=["namespaces", "plain"])


@pytest.mark.slow
@both_columns
@pytest.mark.parametrize(("effect", "act"), [("read", "cat"), ("write", "rm")])
def test_commands_lose_an_effect_altogether(tmp_path, without, effect, act):
    with Sandbox(load(tmp_path, without, f'[[rules]]\ndeny = ["{effect}"]')) as sandbox:
        assert sandbox.run(["true"]).exit_code == 0
        assert sandbox.run([act, tmp_path / "work/a"]).exit_code == 1
    with Sandbox(load(tmp_path, without, "")) as sandbox:
        assert sandbox.run([act, tmp_path / "work/a"]).exit_code == 0


@pytest.mark.slow
@both_columns
def test_commands_and_rules_on_executing_and_connecting(tmp_path, without):
    policy = load(tmp_path, without, '[[rules]]\ndeny = ["execute"]')
    with Sandbox(policy) as sandbox, pytest.raises(AccessDenied, match="may not execute"):
        sandbox.run(["rm", "a"])
    assert (tmp_path / "work/a").exists()
    with loopback.files(tmp_path / "work") as kept, loopback.files(tmp_path / "work") as denied:
        text = f'hosts = {[kept.host, denied.host]}\n[[rules]]\ndeny = ["connect"]\nhosts = {[denied.host]}'
        with Sandbox(load(tmp_path, without, text)) as sandbox:
            assert [sandbox.run(["curl", "-sf", f"{web.url}/a"]).stdout for web in (kept, denied)] == [b"canary", b""]
        assert denied.connections == 0


@pytest.mark.parametrize(
    ("without", "text"),
    [
        ([], '[[rules]]\ndeny = ["delete"]'),
        (["namespaces"], '[[rules]]\ndeny = ["delete"]'),
        (["namespaces", "broker"], '[[rules]]\ndeny = ["read"]\npaths = ["a"]'),
        (["namespaces", "broker"], '[[rules]]\ndeny = ["write"]\npaths = ["a"]'),
    ],
)
def test_a_rule_that_commands_would_escape_refuses_to_start(tmp_path, without, text):
    with pytest.raises(ConfinementError, match=r"rule policy\.toml:4 cannot be enforced"):
        Sandbox(load(tmp_path, without, text))


def test_without_namespaces_only_the_broker_can_guard_a_policy_file_in_the_grants(tmp_path):
    text = 'version = 1\nwrite = ["."]\nwithout = ["namespaces"]'
    (tmp_path / "policy.toml").write_text(text)
    with Sandbox(Policy.load(tmp_path / "policy.toml")) as sandbox:
        assert sandbox.run(["sh", "-c", "echo >> policy.toml"]).denials
    assert (tmp_path / "policy.toml").read_text() == text

    (tmp_path / "policy.toml").write_text(text.replace('"namespaces"', '"namespaces", "broker"'))
    with pytest.raises(ConfinementError, match="which is sealed"):
        Sandbox(Policy.load(tmp_path / "policy.toml"))


def test_confine_refuses_a_rule_that_only_root_upholds(tmp_path):
    load(tmp_path, [], '[[rules]]\ndeny = ["write"]\npaths = ["a"]')
    code = "from safemcp import Policy, confine; confine(Policy.load('policy.toml'))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "The kernel cannot apply the rule policy.toml:4" in done.stderr
