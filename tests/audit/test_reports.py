"""SARIF as GitHub reads it, and audited text in every format."""

import json

import pytest

from safemcp.cli import main

MOUNTS = """\
services:
  a:
    volumes: ['/:/a', '/etc/cron.d:/b', '/srv:/c', '/srv:/d:ro']
"""
WAIVER = 'version = 1\n[[waiver]]\nrule = "host-mount"\nreason = "Accepted."\n'


def band(score):
    """GitHub's name for a security-severity."""
    return "critical" if score > 9 else "high" if score >= 7 else "medium" if score >= 4 else "low"


@pytest.mark.parametrize("waived", [False, True])
def test_each_finding_keeps_its_severity_under_a_described_rule(tmp_path, capsys, waived):
    (tmp_path / "compose.yaml").write_text(MOUNTS)
    (tmp_path / "w.toml").write_text(WAIVER if waived else "version = 1")
    main(["audit", str(tmp_path), "--format=sarif", f"--waivers={tmp_path}/w.toml"])
    [run] = json.loads(capsys.readouterr().out)["runs"]
    rules = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    assert len(rules) == len(run["tool"]["driver"]["rules"])
    for rule in rules.values():
        assert all(0 < len(rule[key]["text"]) <= 1024 for key in ("shortDescription", "fullDescription", "help"))
    shown = [
        (result["ruleId"], result["level"], band(float(rules[result["ruleId"]]["properties"]["security-severity"])))
        for result in run["results"]
    ]
    assert shown == [
        ("host-mount/critical", "error", "critical"),
        ("host-mount", "error", "high"),
        ("host-mount/medium", "warning", "medium"),
        ("host-mount/low", "note", "low"),
    ]
    assert {"suppressions" in result for result in run["results"]} == {waived}


@pytest.mark.parametrize("form", ["text", "json", "sarif"])
def test_audited_text_cannot_drive_a_terminal_or_forge_a_line(tmp_path, capsys, form):
    controls = "\x1b\x7f\x85\x9b\u2028\u202e\u2066\u200f"
    name = f"a{controls}\nforged [here](https://example.com)"
    service = {"privileged": True, "volumes": [f"/srv/{name}:/x"]}
    (tmp_path / f"{controls}.json").write_text(json.dumps({"services": {name: service}}))
    (tmp_path / f"{controls}compose.json").write_text("{")
    (tmp_path / "mcp.json").write_text(json.dumps({"mcp_servers": {name: {"command": "x", "args": [name]}}}))
    variable = json.dumps(f"{name}_TOKEN=swordfish")
    (tmp_path / "p.toml").write_text(f'version = 1\nread = ["/srv"]\n[commands]\nenv = [{variable}]')
    assert main(["audit", str(tmp_path), "--format", form]) == 2
    output = "".join(capsys.readouterr())
    if form == "sarif":
        output += "\n".join(result["message"]["text"] for result in json.loads(output)["runs"][0]["results"])
        assert "](" not in output
    assert "forged" in output
    assert not set(controls) & set(output)
    assert not [line for line in output.split("\n") if line.lstrip().startswith("forged")]
