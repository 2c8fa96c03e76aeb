"""`safemcp audit` on Compose, Kubernetes, `docker inspect` and Dockerfiles, through its command line."""

import json
import re

import pytest
import yaml

PRIVILEGED = "services:\n  web:\n    image: nginx\n    privileged: true\n"
SECRET = "q7Zk2Lm9Xw4Rt8Bn5Vc1"


@pytest.mark.parametrize(
    ("setting", "rules"),
    [
        ("privileged: True", "privileged critical"),
        ('privileged: "${P:-${Q:-yes}}"', "privileged critical"),
        ("privileged: ${P:-false}", ""),
        ("volumes: ['/var/run/docker.sock:/s:ro']", "runtime-socket critical"),
        ("volumes: ['//var/run/../run/:/s']", "runtime-socket critical"),
        ("volumes: ['${S:-/run/podman/podman.sock}:/s']", "runtime-socket critical"),
        ("use_api_socket: true", "runtime-socket critical"),
        ("volumes: [{type: bind, source: /, target: /h}]", "host-mount critical"),
        ("volumes: [{type: bind, source: /etc, target: /h, read_only: true}]", "host-mount high"),
        ("volumes: ['${HOME}/.ssh:/k:ro,z']", "host-mount high"),
        (r"volumes: ['C:\Users\me:/h']", "host-mount critical"),
        ("volumes: ['/etc/cron.d:/c']", "host-mount high"),
        ("volumes: ['/srv/data:/d']", "host-mount medium"),
        ("volumes: ['/etcetera:/d:ro']", "host-mount low"),
        ("volumes: ['./src:/d', 'data:/e', /f]", ""),
        ("volumes: ['disguised:/d']", "host-mount critical"),
        ("volumes: ['/proc/sys:/p']", "host-mount high, proc-writable critical"),
        ("volumes: ['/sys/fs/cgroup:/c']", "cgroup-writable high, host-mount high"),
        ("devices: ['/dev/sda:/dev/x', /dev/fuse]", "host-mount critical"),
        ("device_cgroup_rules: ['b *:* rmw', 'c 188:* rmw']", "host-mount critical"),
        ("volumes: ['${HOME:-/tmp}:/h']", "host-mount critical"),
        ("volumes: ['/proc/1/root:/h:ro']", "host-mount high"),
        ("volumes: ['/run/systemd:/s']", "host-mount high"),
        ("volumes: ['~/.ssh/known_hosts:/k:ro', '~/.ssh/id.pub:/p:ro']", ""),
        ("secrets: [shadow]", "host-mount high"),
        ("env_file: [preload.env, absent.env]", "ld-preload high"),
        ("build: {privileged: true}", "privileged critical"),
        (r'build: {dockerfile_inline: "FROM x\nUSER 1\nENV LD_PRELOAD=./x.so"}', "ld-preload high"),
        (f"command: [sh, -c, 'redis-server --requirepass {SECRET}']", "inline-secret high"),
        (f"environment: {{OPENAI_KEY: {SECRET}, PUBLIC_KEY: a{SECRET}}}", "inline-secret high"),
        (f"""environment: {{HEADERS: '{{"Authorization": "Bearer {SECRET}"}}'}}""", "inline-secret high"),
        ("environment: {SECRET_KEY: dev-only-secret-key-123}", "inline-secret medium"),
        ("cap_add: [cap_sys_admin, CHOWN]", "capability high"),
        ("cap_add: [SYS_MODULE]", "capability critical"),
        ("cap_add: [DAC_READ_SEARCH]", "capability high"),
        ("pid: host", "host-namespace high"),
        ("ipc: host", "host-namespace medium"),
        ("security_opt: ['seccomp:unconfined', no-new-privileges]", "unconfined-profile high"),
        ("security_opt: [systempaths=unconfined]", "proc-writable high"),
        ("user: 0:1000", "root-user medium"),
        ("user: 1000:0", ""),
        ("gpus: all", "gpu-toolkit medium"),
        ("environment: [LD_PRELOAD=/proc/self/cwd/x.so]", "ld-preload high"),
        (f"environment: {{API_KEY: '${{K:-{SECRET}}}'}}", "inline-secret high"),
        (f"command: serve --api-key {SECRET}", "inline-secret high"),
        ("command: pip install langflow==1.2.0", "open-egress medium, root-user low, vulnerable-package critical"),
    ],
)
def test_a_compose_setting(audit, setting, rules):
    volumes = "volumes:\n  disguised: {driver_opts: {type: none, o: bind, device: /}}\n"
    text = f"services:\n  web:\n    image: nginx\n    {setting}\n{volumes}secrets: {{shadow: {{file: /etc/shadow}}}}"
    report = audit({"stack.yml": text, "preload.env": "LD_PRELOAD=./x.so"})
    assert report["rules"] == rules
    assert report["status"] == int("high" in rules or "critical" in rules)
    assert {item["line"] for item in report["findings"] if "Nothing in" not in item["message"]} <= {2, 4}


@pytest.mark.parametrize(
    ("alone", "added", "rule", "before", "after"),
    [
        ("volumes: ['/srv/w:/w']", "command: mcp-shell", "host-mount", "medium", "high"),
        ("cap_add: [SYS_PTRACE]", "pid: host", "capability", "medium", "critical"),
        ("environment: {LD_PRELOAD: ./x.so}", "runtime: nvidia", "ld-preload", "high", "critical"),
        ("cap_add: [SYS_ADMIN]", "security_opt: [apparmor=unconfined]", "cgroup-writable", None, "critical"),
        ("cap_add: [SYS_ADMIN]", "runtime: runsc", "capability", "high", "medium"),
        ("volumes: ['/:/h']", "runtime: kata-fc", "host-mount", "critical", "critical"),
        ("command: mcp-shell", "network_mode: none", "open-egress", "medium", None),
    ],
)
def test_one_fact_changes_the_severity_of_another(audit, alone, added, rule, before, after):
    for extra, severity in (("", before), (added, after)):
        report = audit({"compose.yaml": f"services:\n  a:\n    image: x\n    {alone}\n    {extra}\n"})
        assert {item["rule"]: item["severity"] for item in report["findings"]}.get(rule) == severity
    assert bool(report["notes"]) == bool(re.search("runsc|kata", added))


def test_a_compose_project_is_merged_and_each_finding_points_at_its_own_file(audit):
    report = audit(
        {
            ".env": 'export MODE="host" # why\n',
            "compose.yaml": """\
                include: [parts/more.yml]
                services:
                  a:
                    extends: {file: parts/base.yml, service: base}
                    privileged: true
                """,
            "compose.override.yaml": "services:\n  a:\n    privileged: !reset\n    pid: ${MODE:-}\n",
            "parts/base.yml": "\nservices:\n  base:\n    image: x\n    cap_add: [SYS_PTRACE]\n",
            "parts/more.yml": PRIVILEGED,
        },
        "compose.yaml",
    )
    places = [("compose.override.yaml", 4), ("compose.yaml", 5), ("parts/base.yml", 5), ("parts/more.yml", 4)]
    assert report["places"] == places
    assert report["findings"][1]["message"].endswith("without compose.override.yaml.")
    assert report["findings"][2]["severity"] == "critical"


def test_anchors_merge_and_the_nearest_wins(audit):
    text = """\
        x-a: &a {privileged: true}
        x-b: &b {privileged: false, image: x}
        services:
          first: {<<: [*a, *b]}
          second: {<<: [*b, *a]}
          own: {privileged: false, <<: *a}
        """
    assert [(item["subject"], item["line"]) for item in audit({"c.yml": text})["findings"]] == [("first", 1)]


def workload(kind, pod):
    spec = pod if kind == "Pod" else {"template": {"metadata": {"labels": {"app": "a"}}, "spec": pod}}
    spec = {"jobTemplate": {"spec": spec}} if kind == "CronJob" else spec
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "w"}, "spec": spec}


@pytest.mark.parametrize("dump", [yaml.dump, json.dumps])
@pytest.mark.parametrize("group", ["containers", "initContainers", "ephemeralContainers"])
def test_every_workload_kind_in_a_list(audit, group, dump):
    kinds = [
        "Pod",
        "Deployment",
        "StatefulSet",
        "DaemonSet",
        "ReplicaSet",
        "ReplicationController",
        "Job",
        "CronJob",
        "Rollout",
    ]
    items = [workload(kind, {group: [{"name": kind, "securityContext": {"privileged": True}}]}) for kind in kinds]
    report = audit({"all": dump({"apiVersion": "v1", "kind": "List", "items": items})}, "all")
    assert {item["subject"] for item in report["findings"]} == {f"w/{kind}" for kind in kinds}


@pytest.mark.parametrize(
    ("version", "kind", "spec", "rules"),
    [
        (
            "argoproj.io/v1",
            "Workflow",
            "templates: [container: {securityContext: {privileged: true}}]",
            "privileged critical",
        ),
        (
            "tekton.dev/v1",
            "Task",
            "volumes: [{name: v, hostPath: {path: /}}], steps: [{image: x, volumeMounts: [name: v]}]",
            "host-mount critical",
        ),
        ("v1", "PersistentVolume", "local: {path: /}", "host-mount critical"),
        ("policy/v1beta1", "PodSecurityPolicy", "hostPID: true, privileged: true", ""),
        ("extensions/v1beta1", "PodSecurityPolicy", "hostNetwork: true", ""),
        ("constraints.gatekeeper.sh/v1beta1", "K8sPSPHostNetworkingPorts", "parameters: {hostNetwork: true}", ""),
        ("policies.kubewarden.io/v1", "ClusterAdmissionPolicy", "settings: {hostPID: true}", ""),
        ("v1", "ConfigMap", "hostPID: 'true', image: '${IMAGE}'", ""),
        ("v1", "Service", "selector: {hostNetwork: 'true'}", ""),
        ("example.com/v1", "Bundle", "items: [{apiVersion: policy/v1, kind: Any, spec: {hostPID: true}}]", ""),
        (
            "example.com/v1",
            "Bundle",
            "items: [{apiVersion: v1, kind: Pod, spec: {hostPID: true}}]",
            "host-namespace high",
        ),
        ("monitoring.coreos.com/v1", "Prometheus", "hostNetwork: true", "host-namespace high"),
        ("apps/v1", "Deployment", "template: {spec: {hostPID: true}}", "host-namespace high"),
        ("kyverno.io/v1", "ClusterPolicy", "pattern: {spec: {containers: [image: '{{ x }}']}}", ""),
    ],
)
def test_objects_with_no_pod(audit, version, kind, spec, rules):
    report = audit({"o.yaml": f"apiVersion: {version}\nkind: {kind}\nspec: {{{spec}}}"})
    assert (report["rules"], report["not_audited"]) == (rules, [])


def test_a_pod(audit):
    text = """\
        apiVersion: v1
        kind: Pod
        metadata: {name: p}
        spec:
          hostPID: true
          securityContext: {runAsUser: 0, seccompProfile: {type: Unconfined}}
          volumes:
            - {name: v, hostPath: {path: /var}}
          containers:
            - name: c
              securityContext: {runAsUser: 1000, procMount: Unmasked}
              resources: {limits: {nvidia.com/gpu: 1}}
              volumeMounts: [{name: v, mountPath: /s, subPath: run/docker.sock}]
        """
    assert [(item["rule"], item["line"]) for item in audit({"p.yaml": text})["findings"]] == [
        ("host-namespace", 5),
        ("unconfined-profile", 6),
        ("runtime-socket", 8),
        ("proc-writable", 11),
        ("gpu-toolkit", 12),
    ]


@pytest.mark.parametrize(
    ("app", "egress", "is_open"),
    [("a", [], False), ("a", [{"ports": [{"port": 53}]}], False), ("b", [], True), ("a", [{}], True)],
)
def test_a_network_policy_closes_egress_for_the_pods_that_it_selects(audit, app, egress, is_open):
    spec = {"podSelector": {"matchLabels": {"app": app}}, "policyTypes": ["Egress"], "egress": egress}
    objects = [
        workload("Job", {"containers": [{"name": "mcp-shell"}]}),
        {"apiVersion": "v1", "kind": "NetworkPolicy", "spec": spec},
    ]
    assert ("open-egress medium" in audit({"k.yaml": yaml.dump_all(objects)})["rules"]) == is_open


@pytest.mark.parametrize(
    ("kind", "body", "rules"),
    [
        ("ClusterRole", "rules: [{apiGroups: ['*'], resources: ['*'], verbs: ['*']}]", "rbac critical"),
        ("Role", "rules: [{apiGroups: [''], resources: [pods], verbs: [create]}]", "rbac high"),
        ("Role", "rules: [{apiGroups: [''], resources: [secrets], verbs: [list]}]", "rbac medium"),
        ("ClusterRole", "rules: [{apiGroups: [''], resources: [secrets], verbs: [list]}]", "rbac high"),
        ("ClusterRole", "rules: [{apiGroups: [example.com], resources: ['*'], verbs: ['*']}]", ""),
        ("Role", "rules: [{apiGroups: [''], resources: ['*/exec'], verbs: [create]}]", "rbac high"),
        ("ClusterRoleBinding", "roleRef: {kind: ClusterRole, name: cluster-admin}", "rbac critical"),
        ("RoleBinding", "roleRef: {kind: ClusterRole, name: view}", ""),
    ],
)
def test_rbac(audit, kind, body, rules):
    assert audit({"r.yaml": f"apiVersion: v1\nkind: {kind}\nmetadata: {{name: r}}\n{body}\n"})["rules"] == rules


def test_docker_inspect(audit):
    host = {"Privileged": False, "Binds": ["/:/h:ro"], "CapAdd": None, "PidMode": "host", "ReadonlyPaths": []}
    mounts = [
        {"Type": "bind", "Source": "/", "Destination": "/h", "RW": False},
        {"Type": "bind", "Source": "/run/docker.sock", "Destination": "/s", "RW": True},
        {"Type": "volume", "Source": "/var/lib/docker/volumes/v/_data", "Destination": "/v", "RW": True},
    ]
    text = json.dumps(
        [{"Id": "1", "Name": "/c", "HostConfig": host, "Mounts": mounts, "Config": {"User": ""}}], indent=4
    )
    assert audit({"out.json": text.encode("utf-16")})["rules"] == (
        "host-mount high, host-namespace high, proc-writable high, root-user medium, runtime-socket critical"
    )


@pytest.mark.parametrize(
    ("text", "rules"),
    [
        ("from x\nenv A=1 \\\n# c\n\n LD_PRELOAD=/proc/self/cwd/p.so\nuser 1", "ld-preload high"),
        ("# escape=`\nFROM nvidia/cuda\nENV LD_PRELOAD `\n ./p.so\nUSER 1", "gpu-toolkit medium, ld-preload critical"),
        ("FROM x AS a\nENV LD_PRELOAD=./p.so\nUSER 0\nFROM a", "ld-preload high, root-user medium"),
        ("FROM x AS a\nENV LD_PRELOAD=./p.so\nUSER 0\nFROM y", "root-user low"),
        ("ARG U=root\nFROM x\nARG U\nUSER ${U}", "root-user medium"),
        ("FROM x\nUSER 1\nCOPY <<EOF /f\nUSER root\nEOF\n", ""),
        (
            'FROM x\nRUN python -c "print(1 <<n)" <<"A" <<"B"\nA\nUSER 0\nB\nRUN adduser --disabled-password app',
            "root-user low",
        ),
        ("FROM x\nRUN gpg --recv-key 0123456789ABCDEF\nUSER 1", ""),
        ("FROM x\nARG V=1.2.0\nRUN pip install langflow==$V\nUSER 1", "vulnerable-package critical"),
        (f'FROM x\nARG NPM_TOKEN="{SECRET}"\nUSER 1', "inline-secret high"),
    ],
)
def test_a_dockerfile(audit, text, rules):
    assert audit({"app.Dockerfile": text})["rules"] == rules
