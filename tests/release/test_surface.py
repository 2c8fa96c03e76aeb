"""A program written against a release keeps working: later releases may add, and may neither remove nor change."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

import safemcp
from release import surface
from safemcp import AccessDenied, Policy, Root, Sandbox
from wire import Wire, script, text_of

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def released(name):
    """Each entry of that file, from every release."""
    return [
        pytest.param(key, value, id=f"{release.name}-{key}")
        for release in RELEASES
        for key, value in json.loads((release / f"{name}.json").read_text()).items()
    ]


def assert_callable_as_before(then, now, where):
    assert now["async"] == then["async"], where
    present = {parameter["name"]: parameter for parameter in now["parameters"]}
    for position, parameter in enumerate(then["parameters"]):
        assert present.pop(parameter["name"], None) == parameter, f"{where}({parameter['name']})"
        if parameter["kind"] in POSITIONAL:
            assert now["parameters"][position] == parameter, f"{where}({parameter['name']}) has moved"
    for added in present.values():
        assert "default" in added or added["kind"].startswith("VAR_"), f"{where}({added['name']}) needs a default"


@pytest.mark.parametrize(("name", "then"), released("names"))
def test_names_and_signatures(name, then):
    now = surface.python_names()[name]
    if "members" not in then:
        assert_callable_as_before(then, now, name)
        return
    assert set(then["bases"]) <= set(now["bases"])
    for member, was in then["members"].items():
        if was == "attribute":
            assert now["members"].get(member) == "attribute", f"{name}.{member}"
        else:
            assert_callable_as_before(was, now["members"][member], f"{name}.{member}")


def test_attributes_that_only_instances_have(tmp_path):
    (tmp_path / "a").write_text("text")
    with Root(tmp_path) as root:
        [entry] = root.scandir()
        assert (entry.name, entry.path, entry.relative) == ("a", f"{tmp_path}/a", "a")
        assert (entry.depth, entry.kind) == (1, "file")
        with pytest.raises(AccessDenied) as caught:
            root.write_text(".envrc", "")
    denial = caught.value
    assert (denial.code, denial.resource, denial.errno) == ("protected", f"{tmp_path}/.envrc", 13)
    assert denial.reason and denial.remedy and denial.rule
    assert safemcp.Glob("*.md").pattern == "*.md"

    policy = Policy(read=[tmp_path], commands=safemcp.Commands(max_file_size=1))
    with Sandbox(policy) as sandbox:
        assert sandbox.policy == policy
        assert isinstance(sandbox.namespaces, bool) and isinstance(sandbox.warnings, tuple)
        assert "PATH" in sandbox.environment
        result = sandbox.run(["sh", "-c", 'exec head -c 9 /dev/zero > "$TMPDIR/large"'])
    [limit] = result.denials
    assert limit == (limit.kind, limit.target, limit.message) == ("limit", "file-size", limit.message)
    assert dataclasses.is_dataclass(result)

    server = safemcp.SafeServer("notes", policy)
    assert (server.name, server.policy, server.limits) == ("notes", policy, safemcp.Limits())


SERVER = """
import sys
import httpx2
from safemcp import Call, CommandLine, Root, Sandbox

server = CommandLine("notes", "Notes", commands=True).server()

@server.tool(effects=["read", "execute", "connect"])
def supplied(call: Call, files: Root, sandbox: Sandbox, web: httpx2.Client, async_web: httpx2.AsyncClient) -> dict:
    call.require("read", "a")
    call.progress(1, 2, "half")
    call.checkpoint()
    return {
        "files": [files.read_text("a"), call.files.read_text("a")],
        "commands": [each.run(["cat", "a"]).stdout.decode() for each in (sandbox, call.sandbox)],
        "clients": [isinstance(web, httpx2.Client), isinstance(async_web, httpx2.AsyncClient)],
        "types": [isinstance(files, Root), isinstance(sandbox, Sandbox)],
        "call": [call.principal, call.roots, call.max_output],
    }

server.run()
"""


def test_what_a_server_supplies_to_a_tool(tmp_path):
    (tmp_path / "a").write_text("text")
    with Wire(sys.executable, "-I", "-c", SERVER, tmp_path, roots=[tmp_path.as_uri()]) as server:
        assert server.call("supplied")["structuredContent"] == {
            "files": ["text", "text"],
            "commands": ["text", "text"],
            "clients": [True, True],
            "types": [True, True],
            "call": ["default", [str(tmp_path)], 1 << 20],
        }


def test_the_fields_of_a_report():
    code = "from safemcp import *; p = confine(Policy()).protections[0]; print(p.name, p.state, p.detail[:3])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "landlock enforced ABI\n"


@pytest.mark.parametrize(("command", "then"), released("flags"))
def test_flags(command, then):
    now = surface.flags(command)
    for flag, value in then.items():
        if isinstance(value, list):
            assert now[flag] is True or set(value) <= set(now[flag]), flag
        else:
            assert now[flag] == value, flag


@pytest.mark.parametrize("package", ["safemcp", "safemcp_filesystem", "safemcp_git", "safemcp_shell"])
def test_each_package_runs_as_a_module(package):
    assert safemcp.__version__ in subprocess.check_output([sys.executable, "-m", package, "--version"], text=True)


def assert_accepts_as_before(then, now, where):
    # Whether null is accepted need not show in the schema, so that is tried instead.
    assert set(then["types"]) - {"null"} <= set(now["types"]), where
    assert "choices" not in now or set(then["choices"]) <= set(now["choices"]), where
    assert now.get("default") == then.get("default"), where
    assert set(now.get("required", ())) <= set(then.get("required", ())), where
    if "items" in then:
        assert_accepts_as_before(then["items"], now["items"], f"{where}[]")
    for name, field in then.get("fields", {}).items():
        assert_accepts_as_before(field, now["fields"][name], f"{where}.{name}")


def assert_returns_as_before(then, now, where):
    assert not then["types"] or set(now["types"]) <= set(then["types"]), where
    assert set(then.get("required", ())) <= set(now.get("required", ())), where
    if "items" in then:
        assert_returns_as_before(then["items"], now["items"], f"{where}[]")
    for name, field in then.get("fields", {}).items():
        assert_returns_as_before(field, now["fields"][name], f"{where}.{name}")


@pytest.mark.parametrize(("name", "then"), released("tools"))
def test_tools(name, then, tmp_path):
    with surface.start_server(name, tmp_path) as server:
        now = surface.tools(server)
        for tool, was in then.items():
            assert_accepts_as_before(was["arguments"], now[tool]["arguments"], tool)
            if "result" in was:
                assert_returns_as_before(was["result"], now[tool]["result"], f"the result of {tool}")

            fields = was["arguments"]["fields"]
            nulls = {argument: None for argument, field in fields.items() if "null" in field["types"]}
            # A required argument is left out, or there is nothing to act on, so this changes nothing.
            answer = text_of(server.call(tool, **nulls))
            assert not [argument for argument in nulls if f"'{argument}'" in answer], answer


def test_the_fields_of_results_that_have_no_schema(tmp_path):
    with Wire(script("safemcp-filesystem"), tmp_path) as server:
        result = server.call("write_file", path="a", content="text", operation_id="first")
    operation = result["_meta"]["safemcp/operation"]
    assert (operation["id"], operation["status"]) == ("first", "committed")
    assert operation["state"][0].keys() >= {"path", "type", "size", "sha256"}

    doctor = json.loads(subprocess.run([script("safemcp"), "doctor", "--json"], capture_output=True).stdout)
    assert doctor.keys() >= {"ok", "kernel", "machine", "landlock_abi", "layers"}
    assert doctor["layers"][0].keys() >= {"name", "required", "available", "detail", "cost", "remedy"}
