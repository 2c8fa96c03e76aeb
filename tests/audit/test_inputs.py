"""What `safemcp audit` finds, reads and refuses, its waivers and its reports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from safemcp.audit._discovery import audit_text
from safemcp.audit.rules._catalog import RULES
from safemcp.audit.syntax._json import load_json
from safemcp.audit.syntax._toml import load_toml
from safemcp.audit.syntax._yaml import load_yaml
from safemcp.cli import main
from wire import Wire

PROJECT = Path(__file__).parents[2]
ORDINARY = Path(__file__).parent / "ordinary"
EXAMPLE = PROJECT / "examples/container"
PRIVILEGED = "services:\n  web:\n    image: nginx\n    privileged: true\n"
SECRET = "q7Zk2Lm9Xw4Rt8Bn5Vc1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(audit, encoding, newline):
    content = f"# café\n{PRIVILEGED}".replace("\n", newline).encode(encoding)
    assert audit({"compose.YML": content})["places"] == [("compose.YML", 5)]


def test_json_and_toml_keep_their_lines():
    [root] = load_json('// a\n{ /* b\n */ "url": "http://x/*y*/",\n "list": [\n1,\n],\n}')
    assert (root["url"].text, root["url"].line, [item.line for item in root["list"]]) == ("http://x/*y*/", 3, [5])
    [root] = load_toml('[a."b.c"]\nx = 1\n[[t]]\ny = 1\n[[t]]\nz.y = true\n')
    assert (root["a"]["b.c"]["x"].line, list(root["t"])[1]["z"]["y"].line) == (2, 6)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))
POD = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n    - name: c\n      "
REFUSED = {
    "bomb.yaml": (BOMB, "aliases expanded"),
    "chain.yaml": (CHAIN, "nested"),
    "cycle.yaml": ("a: &a [*a]", "anchor"),
    "deep.yaml": ("[" * 100_000, "nested"),
    "deep.json": ("[" * 100_000, "nested"),
    "deep.toml": ("a = " + "[" * 100_000, "nested"),
    "dotted.toml": ("a." * 100_000 + "a = 1", "nested"),
    "huge.yaml": ("#" * 9_000_000, "larger"),
    "binary.yaml": (b"\x7fELF\0\0", "not text"),
    "empty.yaml": ("", "not a Compose file"),
    "loop.yaml": ("services:\n  a: {extends: a}", "loops"),
    "unset.yaml": (PRIVILEGED.replace("true", "${P}"), "variable"),
    "volume.yaml": (PRIVILEGED.replace("privileged: true", "volumes: ['${V}']"), "variable"),
    "kustomization.yaml": ("apiVersion: v1\nkind: Kustomization\npatches: [patch: 'hostPID: true']", "kustomize"),
    "jinja.yaml": (PRIVILEGED.replace("true", "'{{ p }}'"), "template"),
    "helm.yaml": (POD + "image: {{ .Values.image }}", "template"),
    "quoted.yaml": (POD + 'workingDir: "{{ .Values.dir }}"', "template"),
    "block.yaml": (POD + "image: x\n{{- if .Values.x }}\n", "template"),
    "kindless.yaml": (POD + "image: x\n---\napiVersion: v1\nspec: {hostPID: true}", "no `kind`"),
    "envsubst.yaml": (POD + "image: ${IMAGE}", "template"),
    "Dockerfile": ("FROM {{ base }}\nUSER 1", "template"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_never_clean_and_hides_nothing_else(audit, name):
    content, reason = REFUSED[name]
    report = audit({name: content, "good.yml": PRIVILEGED}, name, "good.yml")
    assert (report["status"], report["rules"]) == (2, "privileged critical")
    assert [(item["file"], reason in item["reason"]) for item in report["not_audited"]] == [(name, True)]


# The limit may first fall due inside a finalizer, where Python reports its exception and goes on.
in_a_finalizer_too = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@in_a_finalizer_too
def test_the_limit_on_time_outlasts_a_finalizer(audit, monkeypatch):
    def spin():
        for _ in range(10**8):
            pass

    class SlowToGo:
        def __del__(self):
            spin()

    def endless(*arguments):
        SlowToGo()
        spin()
        return []

    monkeypatch.setattr("safemcp.audit._discovery.MAX_SECONDS", 0.02)
    monkeypatch.setattr("safemcp.audit._discovery._audit_text", endless)
    assert "processor time" in audit({"k.json": "{}"})["not_audited"][0]["reason"]


@in_a_finalizer_too
def test_what_takes_too_long_is_not_audited(audit, monkeypatch):
    monkeypatch.setattr("safemcp.audit._discovery.MAX_SECONDS", 0.2)
    policy = {"apiVersion": "v1", "kind": "NetworkPolicy", "spec": {"policyTypes": ["Egress"]}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [{}]}}
    report = audit({"k.json": json.dumps([policy, pod] * 8000)})
    assert report["status"] == 2
    assert "processor time" in report["not_audited"][0]["reason"]


@pytest.mark.parametrize(
    ("name", "text", "status"),
    [
        ("docker-compose.yml", "web:\n  privileged: true", 2),
        ("docker-compose.yml", "services:\nweb:\n  privileged: true", 2),
        ("safemcp.toml", 'write = ["/srv"]', 2),
        ("api-Dockerfile", "FROM x\nENV LD_PRELOAD=./x.so", 1),
        ("dockerfile.dev", "FROM x\nENV LD_PRELOAD=./x.so", 1),
        ("a.code-workspace", '{"settings": {"mcp": {"servers": {"s": {"command": "mcp-shell"}}}}}', 1),
        ("docker-compose.yml", "on: push\njobs: {build: {steps: []}}", 0),
        ("values.yaml", "services: {api: {image: '{{ .Chart.Name }}'}}", 0),
        ("dockerfile_utils.go", "package x", 0),
        ("dockerfile.png", b"\x89PNG\0", 0),
        ("Dockerfile.dockerignore", "*", 0),
        ("claude-notes.yaml", "a: b: c", 0),
    ],
)
def test_what_a_search_takes_for_ours(audit, name, text, status):
    assert audit({name: text, "ok/Dockerfile": "FROM x\nUSER 1"})["status"] == status


@pytest.mark.parametrize("flags", [["d/devcontainer.json"], []])
def test_a_dev_container_brings_its_files_once(audit, flags):
    files = {"d/devcontainer.json": '{"dockerComposeFile": "../c.yml"}', "c.yml": PRIVILEGED}
    assert audit(files, *flags)["places"] == [("c.yml", 4)]
    files = {"d/devcontainer.json": '{"build": {"dockerfile": "Dockerfile"}}', "d/Dockerfile": "FROM x\nUSER 0"}
    assert audit(files | {"c.yml": ""}, *flags)["places"] == [("d/Dockerfile", 2)]


def test_a_search_skips_what_is_not_ours(audit):
    assert audit({})["status"] == 2
    os.mkfifo("pipe.yaml")
    os.symlink(".", "loop")
    files = {
        "a/b/stack.yaml": PRIVILEGED,
        "node_modules/x/compose.yaml": PRIVILEGED,
        "broken.json": "{",
        "ci.yml": "on: push",
    }
    report = audit(files | {"chart/pod.yaml": REFUSED["helm.yaml"][0], "dockerfile.py": "x = 1"})
    assert (report["places"], [item["file"] for item in report["not_audited"]]) == (
        [("a/b/stack.yaml", 4)],
        ["chart/pod.yaml"],
    )
    assert audit({}, "--exclude", "chart")["status"] == 1
    assert len(audit({}, "pipe.yaml", "absent.yaml")["not_audited"]) == 2


@pytest.mark.parametrize("form", ["text", "json", "sarif"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", f"services:\n  a:\n    environment: [TOKEN={SECRET}]\n    volumes: ['/srv/{SECRET}:/x']"),
        ("c.yaml", f"services:\n  a:\n    image: x\n    environment: {{URL: 'postgres://u:{SECRET}@db'}}"),
        ("c.yaml", "services:\n  a:\n    volumes: ['/srv/${TOKEN}:/x']"),
        ("c.yaml", f"services:\n  TOKEN: *{SECRET}"),
        ("c.yaml", f"services:\n  TOKEN: '{SECRET}"),
        ("c.json", f'{{"token": {SECRET}}}'),
        ("c.toml", f"[{SECRET}]\n[{SECRET}]"),
        ("Dockerfile", f'FROM x\nRUN curl -H "Authorization: Bearer {SECRET}" example.com'),
    ],
)
def test_no_secret_is_printed(tmp_path, capsys, name, text, form):
    (tmp_path / ".env").write_text(f"TOKEN={SECRET}")
    (tmp_path / name).write_text(text)
    assert main(["audit", str(tmp_path / name), "--format", form, "--fail-on", "medium"]) != 0
    assert SECRET not in "".join(capsys.readouterr())


def test_waivers_of_version_1(audit):
    waivers = """\
        version = 1
        [[waiver]]
        rule = "privileged"
        file = "../ci/*.yml"
        subject = "web"
        reason = "A disposable machine."
        expires = 2999-01-01
        [[waiver]]
        rule = "privileged"
        reason = "For a week."
        expires = 2020-01-01
        """
    report = audit({"ci/a.yml": PRIVILEGED, "b.yml": PRIVILEGED, "etc/w.toml": waivers}, "--waivers", "etc/w.toml")
    assert (report["status"], report["places"]) == (1, [("b.yml", 4)])
    assert [(item["file"], item["reason"]) for item in report["waived"]] == [("ci/a.yml", "A disposable machine.")]
    assert "expired" in report["notes"][0]["message"]
    assert audit({}, "ci", "--waivers", "etc/w.toml")["status"] == 0
    assert audit({}, "ci")["status"] == 1


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("version = 2", "upgrade"),
        ('version = 1\n[[waiver]]\nrule = "rbac"', "reason"),
        ('version = 1\n[[waiver]]\nrule = "rbac"\nreason = " "', "empty"),
        ('version = 1\n[[waiver]]\nrule = "priviliged"\nreason = "x"', "`privileged`"),
        ('version = 1\n[[waiver]]\nrule = "rbac"\nreason = "x"\nfiles = "a"', "`file`"),
    ],
)
def test_a_bad_waiver_file(tmp_path, capsys, text, hint):
    (tmp_path / "w.toml").write_text(text)
    assert main(["audit", str(ORDINARY), "--waivers", str(tmp_path / "w.toml")]) == 2
    assert hint in capsys.readouterr().err


def test_standard_input_as_text_and_sarif():
    def piped(*flags):
        text = PRIVILEGED.replace("web", r'"w\e[2J\nb"')
        command = [sys.executable, "-m", "safemcp", "audit", "-", *flags]
        return subprocess.run(command, input=text, capture_output=True, text=True).stdout

    assert piped().startswith(r"<stdin>:4: critical [privileged] w\x1b[2J\nb: ")
    [run] = json.loads(piped("--format", "sarif"))["runs"]
    [result] = run["results"]
    scores = {rule["id"]: rule["properties"]["security-severity"] for rule in run["tool"]["driver"]["rules"]}
    assert scores["privileged"] == "9.5"
    assert (result["ruleId"], result["level"]) == ("privileged", "error")
    assert result["locations"][0]["physicalLocation"]["region"] == {"startLine": 4}


def test_an_ordinary_deployment_passes(audit):
    report = audit({}, str(ORDINARY))
    assert report["status"] == 0
    assert [item["subject"] for item in report["findings"] if item["rule"] == "inline-secret"] == ["api/api", "db"]
    assert audit({}, str(ORDINARY), "--fail-on", "medium")["status"] == 1


def shapes(value, replacement):
    """The value with each of its parts replaced in turn."""
    yield replacement
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in shapes(value[key], replacement))
    elif isinstance(value, list):
        yield from ([other] for item in value for other in shapes(item, replacement))


@pytest.mark.parametrize("replacement", [None, "${", [[{"a": None}]]])
def test_a_value_of_the_wrong_shape_never_crashes(tmp_path, replacement):
    for name in ("compose.yaml", "app.yaml"):
        for document in filter(None, yaml.safe_load_all((ORDINARY / name).read_text())):
            for shape in shapes(document, replacement):
                assert all(item.file for item in audit_text(tmp_path / "x.json", json.dumps(shape)))


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.recursive(
        st.none() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text("abc"), inner), max_leaves=12
    )
)
def test_the_loaders_agree_with_the_writers(value):
    def plain(node):
        if isinstance(node.value, dict):
            return {key: plain(child) for key, child in node.value.items()}
        return [plain(child) for child in node.value] if isinstance(node.value, list) else node.value

    assert plain(load_json(json.dumps([value]))[0]) == plain(load_yaml(yaml.dump([value]))[0]) == [value]


def test_the_example_audits_clean(audit):
    report = audit({}, str(EXAMPLE), "--fail-on", "info")
    assert (report["status"], report["findings"]) == (0, [])
    softened = (EXAMPLE / "compose.yaml").read_text().replace("workspace:/", "/srv/work:/")
    assert audit({"compose.yaml": softened})["rules"] == "host-mount high, host-mount medium, host-mount medium"


@pytest.mark.slow
@pytest.mark.parametrize("service", ["filesystem", "git", "shell"])
def test_the_commands_of_the_example_start_servers(tmp_path, service):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / "hello.txt").write_text("")
    program, *flags, _ = yaml.safe_load((EXAMPLE / "compose.yaml").read_text())["services"][service]["command"]
    tool, arguments = {
        "filesystem": ("list_directory", {"path": str(tmp_path)}),
        "git": ("git_status", {"repo_path": str(tmp_path)}),
        "shell": ("run_command", {"command": "ls"}),
    }[service]
    with Wire(Path(sys.executable).with_name(program), *flags, tmp_path) as wire:
        assert "hello.txt" in wire.ok(tool, **arguments)


def test_the_manual_has_every_rule():
    manual = (PROJECT / "docs/audit.md").read_text()
    assert [rule for rule in RULES if f"| `{rule}` |" not in manual] == []
