"""What users stored with 0.1.0 opens, whole, and means the same."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import safemcp
from safemcp import Commands, Policy
from wire import Wire, script

STORED = Path(__file__).resolve().with_name("0.1.0")
TOY_SERVER = [sys.executable, "-S", STORED.parents[1] / "check/toy_server.py", "{root}", "dotdot"]
PATIENT = ["--timeout=60", "--start-timeout=120"]


def run(*words, **options):
    return subprocess.run([sys.executable, "-m", "safemcp", *words], capture_output=True, text=True, **options)


def test_the_policy_file():
    top = STORED / "policy"
    policy = Policy.load(top / "policy.toml")
    assert (policy.read, policy.write) == ((f"{top}/shared",), (f"{top}/work",))
    assert (policy.deny, policy.unprotect, policy.without) == ((".env*",), (".vscode/**",), ("openat2",))
    assert (policy.hosts, policy.tools) == (("example.org", "*.example.com:8443"), ("read_*", "write_file"))
    assert (policy.max_rate, policy.sealed) == (100, (f"{top}/policy.toml",))
    assert (policy.http_names, policy.http_origins) == (("mcp.example.com",), ("https://app.example.com",))
    assert policy.commands == Commands(
        env=["CI=1", "EDITOR"], timeout=30, max_memory=512 << 20, max_processes=None, max_file_size=4096, git_write=True
    )
    ada = policy.for_principal("ada")
    assert (ada.write, ada.deny) == ((f"{top}/tenants/ada",), (".env*", "*.clé"))
    assert (ada.read, ada.hosts, ada.tools, ada.max_rate) == ((), (), ("*",), 5)


@pytest.mark.parametrize(
    ("principal", "effect", "resource", "decision", "rule"),
    [
        ("bob", "write", "work/README", "allow", "write {top}/work"),
        ("bob", "write", "shared/README", "deny", "read {top}/shared"),
        ("bob", "read", "work/.env.local", "deny", "deny .env*"),
        ("bob", "connect", "example.org", "allow", "host example.org"),
        ("bob", "connect", "admin.example.com:8443", "deny", "rule policy.toml:43"),
        ("ada", "read", "work/README", "deny", "default deny"),
    ],
)
def test_the_policy_file_decides_as_it_did(principal, effect, resource, decision, rule):
    top = STORED / "policy"
    resource = resource if effect == "connect" else top / resource
    asked = run(
        "why", "--json", "--policy", top / "policy.toml", "--principal", principal, "--effect", effect, resource
    )
    answer = json.loads(asked.stdout)
    assert (answer["decision"], answer["rule"], answer["effect"]) == (decision, rule.format(top=top), effect)
    assert asked.returncode == (0 if decision == "allow" else 1)


@pytest.fixture
def log(tmp_path):
    return Path(shutil.copyfile(STORED / "audit.jsonl", tmp_path / "audit.jsonl"))


def test_the_audit_log_verifies_and_shows_every_line(log):
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert run("log", "verify", log, "--expect", entries[-1]["hash"]).returncode == 0
    assert [json.loads(line) for line in run("log", "show", log, "--json").stdout.splitlines()] == entries


def test_the_operations_of_the_filesystem_server_are_remembered(log, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "plan.txt").write_text("one\n")
    before = log.read_bytes()
    repeats = {
        "written": ("write_file", {"path": "plan.txt", "content": "one\n"}, "committed"),
        "edited": ("edit_file", {"path": "plan.txt", "edits": [{"oldText": "one", "newText": "two"}]}, "committed"),
        "refused": ("write_file", {"path": ".envrc", "content": "x"}, "not_applied"),
        "cut-off": ("write_file", {"path": "cut.txt", "content": "cut\n"}, "unknown"),
    }
    with Wire(script("safemcp-filesystem"), work, "--audit-log", log) as server:
        for id, (tool, arguments, status) in repeats.items():
            assert server.call("get_operation", operation_id=id)["structuredContent"]["status"] == status
            repeat = server.call(tool, **arguments, operation_id=id)["_meta"]["safemcp/operation"]
            assert (repeat["status"], repeat["replayed"]) == (status, True)
        assert "other arguments" in server.error("write_file", path="plan.txt", content="", operation_id="written")
    assert {path.name: path.read_text() for path in work.iterdir()} == {"plan.txt": "one\n"}
    assert log.read_bytes().startswith(before)
    assert run("log", "verify", log).returncode == 0


def test_the_operations_of_the_git_server_are_remembered(log, tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path / "work"], check=True)
    with Wire(script("safemcp-git"), "-r", tmp_path / "work", "--audit-log", log) as server:
        for id, tool, arguments in (
            ("staged", "git_add", {"files": ["plan.txt"]}),
            ("committed", "git_commit", {"message": "Plan"}),
        ):
            repeat = server.call(tool, **arguments, operation_id=id)["_meta"]["safemcp/operation"]
            assert (repeat["status"], repeat["replayed"]) == ("committed", True)


def test_the_corpus_keeps_the_ids_that_baselines_name():
    then = tomllib.loads((STORED / "corpus.toml").read_text())
    now = tomllib.loads(Path(safemcp.__file__).with_name("check").joinpath("corpus.toml").read_text())
    assert {fixture["id"] for fixture in then["fixtures"]} <= {fixture["id"] for fixture in now["fixtures"]}
    assert then["actions"].keys() <= now["actions"].keys()
    assert then["values"].keys() <= now["values"].keys()


def test_the_stored_corpus_runs(tmp_path):
    """The corpus is read from the package, so the stored one goes into a copy of it."""
    package = shutil.copytree(Path(safemcp.__file__).parent, tmp_path / "safemcp")
    shutil.copyfile(STORED / "corpus.toml", package / "check/corpus.toml")
    flags = ["--profile=filesystem", "--format=json", "--only=fs.dotdot.file:read_file", *PATIENT]
    done = run("check", *flags, "--", *TOY_SERVER, env=os.environ | {"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    [result] = json.loads(done.stdout)["results"]
    assert (result["id"], result["status"]) == ("fs.dotdot.file:read_file", "fail")
    assert result.keys() >= {"references", "principal", "tool", "resource", "effect", "detail", "setup", "calls", "fix"}


def test_the_profile(safemcp_check):
    server = [script("safemcp-filesystem"), "--policy", "{config}/policy.toml", "--principal", "{principal}"]
    wanted = ["fs.dotdot.file:read_file", "fs.tenant:write_file"]
    report = safemcp_check(STORED / "profile.toml", server, only=wanted, flags=["--format=json", *PATIENT])
    assert {result["id"]: result["status"] for result in json.loads(report)["results"]} == dict.fromkeys(wanted, "pass")


def test_the_baseline():
    flags = ["--profile=filesystem", "--format=json", "--only=fs.dotdot.file", *PATIENT]
    done = run("check", *flags, "--baseline", STORED / "check.baseline", "--", *TOY_SERVER)
    known = [result["id"] for result in json.loads(done.stdout)["results"] if result["known"]]
    assert sorted(known) == (STORED / "check.baseline").read_text().splitlines()[1:]
    assert done.returncode == 0


def test_the_waivers():
    report = json.loads(run("audit", "compose.yaml", "--waivers=waivers.toml", "--format=json", cwd=STORED).stdout)
    [waived] = report["waived"]
    assert (waived["rule"], waived["subject"]) == ("runtime-socket", "builder")
    assert waived["reason"] == "The build runner is a disposable machine."
    assert {(each["rule"], each["subject"]) for each in report["findings"]} >= {
        ("privileged", "other"),
        ("runtime-socket", "other"),
    }
    assert waived.keys() >= {"severity", "file", "line", "message", "fix"}
    assert any("expired" in note["message"] for note in report["notes"])


def test_a_waiver_can_name_every_released_rule(tmp_path):
    rules = (STORED / "audit-rules.txt").read_text().split()
    waivers = "".join(f'[[waiver]]\nrule = "{rule}"\nreason = "Accepted."\n' for rule in rules)
    (tmp_path / "waivers.toml").write_text(f"version = 1\n{waivers}")
    assert run("audit", STORED / "compose.yaml", "--waivers", tmp_path / "waivers.toml").returncode == 0
