"""Compose projects of several files, and what a service starts besides its own container."""

import pytest

SWITCHED = "services: {a: {image: x, privileged: '${P:-false}'}}"
PRIVILEGED = "privileged critical"
SECRET = "q7Zk2Lm9Xw4Rt8Bn5Vc1"

# Each gives the same findings as what `docker compose config` 5.5 prints for it.
INCLUDES = {
    "its own .env": ("include: [sub/s.yaml]", {"sub/s.yaml": SWITCHED, "sub/.env": "P=true"}, PRIVILEGED),
    "the outer .env": ("include: [sub/s.yaml]", {"sub/s.yaml": SWITCHED, ".env": "P=true"}, PRIVILEGED),
    "the outer .env wins": (
        "include: [sub/s.yaml]",
        {"sub/s.yaml": SWITCHED, "sub/.env": "P=true", ".env": "P=false"},
        "",
    ),
    "its .env sees the outer one": (
        "include: [sub/s.yaml]",
        {"sub/s.yaml": SWITCHED, "sub/.env": "P=${Q}", ".env": "Q=true"},
        PRIVILEGED,
    ),
    "its .env stays its own": (
        f"include: [sub/s.yaml]\n{SWITCHED}",
        {"sub/s.yaml": "services: {b: {image: x}}", "sub/.env": "P=true"},
        "",
    ),
    "env_file replaces .env": (
        "include: [{path: sub/s.yaml, env_file: e}]",
        {"sub/s.yaml": SWITCHED, "sub/.env": "P=true", "e": "Q=1"},
        "",
    ),
    "the last env_file wins": (
        "include: [{path: sub/s.yaml, env_file: [e, f]}]",
        {"sub/s.yaml": SWITCHED, "e": "P=false", "f": "P=true"},
        PRIVILEGED,
    ),
    "project_directory holds .env": (
        "include: [{path: sub/s.yaml, project_directory: other}]",
        {"sub/s.yaml": SWITCHED, "sub/.env": "P=false", "other/.env": "P=true"},
        PRIVILEGED,
    ),
    "project_directory moves mounts": (
        "include: [{path: s.yaml, project_directory: /etc}]",
        {"s.yaml": "services: {a: {image: x, volumes: ['./cron.d:/c']}}"},
        "host-mount high",
    ),
    "project_directory moves nested includes": (
        "include: [{path: sub/s.yaml, project_directory: other}]",
        {"sub/s.yaml": "include: [n.yaml]", "sub/n.yaml": "{}", "other/n.yaml": SWITCHED, ".env": "P=true"},
        PRIVILEGED,
    ),
    "a list of paths is merged, in the first one's directory": (
        "include: [{path: [sub/s.yaml, o.yaml]}]",
        {"sub/s.yaml": "services: {a: {image: x, pid: host}}", "sub/.env": "P=true", "o.yaml": SWITCHED},
        f"host-namespace high, {PRIVILEGED}",
    ),
    "a later path resets": (
        "include: [{path: [s.yaml, o.yaml]}]",
        {"s.yaml": "services: {a: {image: x, pid: host}}", "o.yaml": "services: {a: {pid: !reset null}}"},
        "",
    ),
    "no override file is implied": (
        "include: [sub/compose.yaml]",
        {"sub/compose.yaml": SWITCHED, "sub/compose.override.yaml": "services: {a: {pid: host}}"},
        "",
    ),
    "nested": (
        "include: [a/s.yaml]",
        {"a/s.yaml": "include: [{path: b/s.yaml, env_file: e}]", "a/e": "P=true", "a/b/s.yaml": SWITCHED},
        PRIVILEGED,
    ),
    "one file in two contexts": (
        "include: [{path: s.yaml, env_file: e}, {path: s.yaml, env_file: f}]",
        {"s.yaml": "services: {a: {image: x, cap_add: ['${C}']}}", "e": "C=CHOWN", "f": "C=SYS_ADMIN"},
        "capability high",
    ),
    "the earlier entry wins": (
        "include: [s.yaml, t.yaml]",
        {"s.yaml": SWITCHED.replace("false", "true"), "t.yaml": SWITCHED},
        PRIVILEGED,
    ),
    "a diamond": (
        "include: [l.yaml, r.yaml]",
        {"l.yaml": "include: [s.yaml]", "r.yaml": "include: [s.yaml]", "s.yaml": SWITCHED, ".env": "P=true"},
        PRIVILEGED,
    ),
    "the outer file adds to a service": (
        "include: [s.yaml]\nservices: {a: {cap_add: [SYS_PTRACE]}}",
        {"s.yaml": "services: {a: {image: x, pid: host}}"},
        "capability critical, host-namespace high",
    ),
    "the outer file extends a service": (
        "include: [sub/s.yaml]\nservices: {b: {extends: a}}",
        {"sub/s.yaml": SWITCHED, "sub/.env": "P=true"},
        f"{PRIVILEGED}, {PRIVILEGED}",
    ),
    "the outer file uses a volume": (
        "include: [sub/s.yaml]\nservices: {a: {image: x, volumes: ['data:/d']}}",
        {"sub/s.yaml": "volumes: {data: {driver_opts: {o: bind, device: '${D}'}}}", "sub/.env": "D=/"},
        "host-mount critical",
    ),
    "extends keeps the variables and moves the directory": (
        "include: [sub/s.yaml]",
        {
            "sub/s.yaml": "services: {b: {extends: {file: lib/base.yaml, service: a}}}",
            "sub/lib/base.yaml": "services: {a: {image: x, privileged: '${P}', env_file: e}}",
            "sub/lib/e": "LD_PRELOAD=./x.so",
            "sub/lib/.env": "P=false",
            "sub/.env": "P=true",
        },
        f"ld-preload high, {PRIVILEGED}",
    ),
    "a variable in the path": (
        "include: ['${D}/s.yaml']",
        {".env": "D=sub", "sub/s.yaml": SWITCHED, "sub/.env": "P=true"},
        PRIVILEGED,
    ),
}


@pytest.mark.parametrize("case", INCLUDES)
def test_include(audit, case):
    top, files, rules = INCLUDES[case]
    report = audit({f"app/{name}": text for name, text in (files | {"top.yaml": top}).items()}, "app/top.yaml")
    assert (report["rules"], report["not_audited"]) == (rules, [])


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("compose.yaml", "loops"),
        ("sub/back.yaml", "loops"),
        ("{path: [sub/empty.yaml, compose.yaml]}", "loops"),
        ("absent.yaml", "No such file"),
        ("sub/list.yaml", "one mapping"),
        ("{path: sub/empty.yaml, env_file: absent}", "env_file"),
        ("{project_directory: sub}", "no `path`"),
        ("'oci://example.com/app'", "remote"),
        ("'${UNSET}/s.yaml'", "variable"),
    ],
)
def test_an_include_that_cannot_be_read_hides_nothing_else(audit, entry, reason):
    files = {"sub/back.yaml": "include: [../compose.yaml]", "sub/empty.yaml": "{}", "sub/list.yaml": "[]"}
    files["compose.yaml"] = f"include: [{entry}]\nservices: {{a: {{privileged: true}}}}"
    report = audit(files, "compose.yaml")
    assert (report["status"], report["rules"]) == (2, PRIVILEGED)
    assert [reason in item["reason"] for item in report["not_audited"]] == [True]


def test_includes_that_multiply_are_refused(audit):
    files = {"20.yaml": SWITCHED}
    for level in range(20):
        entries = [f"{{path: {level + 1}.yaml, env_file: {side}{level}}}" for side in "lr"]
        files |= {f"{level}.yaml": f"include: [{', '.join(entries)}]"}
        files |= {f"{side}{level}": f"V{level}={side}" for side in "lr"}
    report = audit(files, "0.yaml")
    assert report["status"] == 2
    assert all("1,000 files" in item["reason"] for item in report["not_audited"])


@pytest.mark.parametrize(("variables", "status", "places"), [("P=true", 1, [("sub/s.yaml", 3)]), ("Q=1", 2, [])])
def test_in_a_search_the_including_project_gives_a_file_its_variables(audit, variables, status, places):
    files = {"sub/s.yaml": "services:\n  a:\n    privileged: ${P}", "e": variables}
    report = audit(files | {"compose.yaml": "include: [{path: sub/s.yaml, env_file: e}]"})
    assert (report["status"], report["places"]) == (status, places)


@pytest.mark.parametrize("section", ["services", "jobs"])
@pytest.mark.parametrize(
    ("setting", "rules"),
    [
        *((f"{hook}: [privileged: true]", PRIVILEGED) for hook in ("pre_start", "post_start", "pre_stop")),
        ("develop: {watch: [exec: {privileged: true}]}", PRIVILEGED),
        ("pre_start: [{command: migrate}]", ""),
        ("post_start: [user: root]", "root-user medium"),
        ("pre_start: [image: 'langflowai/langflow:1.8.0']", "root-user low, vulnerable-package critical"),
        (f"pre_stop: [command: flush --token {SECRET}]", "inline-secret high"),
        ("pre_start: [environment: [LD_PRELOAD=./x.so]]", "ld-preload high"),
        ("pre_start: [volumes: ['/var/run/docker.sock:/s']]", "runtime-socket critical"),
        ("pid: host, pre_start: [cap_add: [SYS_PTRACE]]", "capability critical, host-namespace high"),
        ("user: root, pre_start: [command: a], build: .", "root-user medium"),
        ("build: {entitlements: [security.insecure]}", PRIVILEGED),
        ("build: {entitlements: [network.host]}", "host-namespace high"),
        ("build: {network: host}", "host-namespace high"),
        ("runtime: runsc, build: {privileged: true}", PRIVILEGED),
        ("build: {secrets: [shadow]}", "host-mount high"),
        ("build: /", "host-mount high"),
        ("build: {additional_contexts: ['keys=~/.ssh']}", "host-mount high"),
        ("build: {context: ../app, network: none, additional_contexts: {b: 'docker-image://b'}}", ""),
        ("provider: {type: cloud}", "unconfined-server medium"),
    ],
)
def test_hooks_and_builds(audit, section, setting, rules):
    text = f"{section}: {{web: {{image: x, {setting}}}}}\nsecrets: {{shadow: {{file: /etc/shadow}}}}"
    report = audit({"compose.yaml": text})
    assert (report["rules"], report["not_audited"]) == (rules, [])
    assert {item["subject"] for item in report["findings"]} <= {"web"}  # which is what a waiver names


@pytest.mark.parametrize(
    "setting", ["pre_start: [privileged: '${P}']", "build: {entitlements: ['${E}']}", "use_api_socket: '${S}'"]
)
def test_a_privilege_that_hangs_on_an_unset_variable_is_not_clean(audit, setting):
    assert audit({"compose.yaml": f"services: {{a: {{{setting}}}}}"})["status"] == 2


@pytest.mark.parametrize(
    ("name", "text", "rules"),
    [
        ("Dockerfile", "FROM x\nRUN --security=insecure make\nUSER 1", PRIVILEGED),
        ("Dockerfile", "FROM x\nRUN --mount=type=cache,target=/c --network=host make\nUSER 1", "host-namespace high"),
        ("Dockerfile", "FROM x\nRUN echo --network=host\nUSER 1", ""),
        ("devcontainer.json", '{"build": {"options": ["--allow", "security.insecure"]}}', PRIVILEGED),
        ("devcontainer.json", '{"build": {"options": ["--network=host"]}}', "host-namespace high"),
    ],
)
def test_a_builds_privileges_in_other_files(audit, name, text, rules):
    assert audit({name: text})["rules"] == rules
