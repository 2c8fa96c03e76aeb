import pytest

from safemcp.audit.model._finding import Severity
from safemcp.audit.rules._advisories import ADVISORIES, FILESYSTEM
from safemcp.audit.rules._versions import findings_in, upgraded


@pytest.mark.parametrize(
    ("text", "advisory", "fixed"),
    [
        (f"npx -y {FILESYSTEM}@0.6.2 /srv", "CVE-2025-53109", "2.3.0"),
        (f"npm i -g {FILESYSTEM}@2025.3.28", "CVE-2025-53110", "2.3.0"),
        (f"{FILESYSTEM}@^0.5.1", "CVE-2025-53109", "2.3.0"),
        ("uvx mcp-server-git@2025.7.1", "CVE-2025-68143", "2026.11.18"),
        ("pip install MCP_Server_Git==2025.12.18", "CVE-2026-27735", "2026.11.18"),
        ("pip install 'langflow[local] == 1.2'", "CVE-2025-3248", "1.13.0"),
        ("pip install 'Langflow>=1.0,<1.3'", "CVE-2025-3248", "1.13.0"),
        ("pip install langflow~=1.2.0", "CVE-2025-3248", "1.13.0"),
        ("pip install langflow==1.2.*", "CVE-2025-3248", "1.13.0"),
        ("pip install ./langflow-1.2.0-py3-none-any.whl", "CVE-2025-3248", "1.13.0"),
        ("registry.example:5000/langflowai/langflow:v1.2.0@sha256:00", "CVE-2025-3248", "1.13.0"),
        ("curl -LO https://example.com/runc/releases/download/v1.1.11/runc.amd64", "CVE-2024-21626", "1.2.8"),
        ("langflowai/langflow:1.8.0", "CVE-2026-33017", "1.13.0"),
        ("pip install langflow==1.9.1", "CVE-2026-48519", "1.13.0"),
        ("pip install langflow==1.12.8", "CVE-2026-110186", "1.13.0"),
        ("uvx mcp-server-git==2026.11.11", "GHSA-pm7p-vphh-2cg7", "2026.11.18"),
        ("nvidia-container-toolkit=1.19.0-1", "CVE-2026-24260", "1.19.1"),
        ("runc@v1.0.0-rc6", "CVE-2019-5736", "1.2.8"),
        ("runc@v1.4.0-rc.2", "CVE-2025-31133", "1.4.0-rc.3"),
        ("apt-get install nvidia-container-toolkit=1.17.7-1", "CVE-2025-23266", "1.19.1"),
        ("nvidia/k8s/container-toolkit:v1.16.1-ubuntu20.04", "CVE-2024-0132", "1.19.1"),
    ],
)
def test_an_affected_version_is_found_and_its_upgrade_is_clean(text, advisory, fixed):
    (finding,) = findings_in(text, 7)
    assert (finding.rule, finding.line) == ("vulnerable-package", 7)
    assert finding.severity >= Severity.HIGH
    assert advisory in finding.message
    assert f"Upgrade to {fixed} " in finding.fix
    assert not list(findings_in(upgraded(text), 7))


@pytest.mark.parametrize(
    "text",
    [
        *(f"{FILESYSTEM}{version}" for version in ("", "@latest", "@2.3.0", "@^2.0.1", "@2")),
        *("mcp-server-git==2026.11.18", "mcp-server-github==0.1.0", "my-mcp-server-git==0.1.0", "mcp-server-git>=0.6"),
        *("langflow==1.13.0", "langflow==1.20.0", "langflow~=1.2", "langflow:1", "langflow-1", "http://langflow:7860"),
        *("langflow<2", "runc=1.2.8", "runc=1.3.3", "runc@1.4.0", "trunc=1.0.0", "nvidia-container-toolkit=1.19.1-1"),
    ],
)
def test_fixed_floating_and_unrelated_names_are_clean(text):
    assert not list(findings_in(text, 1))


@pytest.mark.parametrize("version", ["2.0.1", "2025.7.1", "2026.8.31", "^2025.3.28"])
def test_the_filesystem_servers_dated_versions_are_older_than_its_fix(version):
    (finding,) = findings_in(f"{FILESYSTEM}@{version}", 1)
    assert finding.severity == Severity.MEDIUM
    assert upgraded(f"{FILESYSTEM}@{version}").endswith("2.3.0")


def test_a_distributions_build_may_have_backports():
    (finding,) = findings_in("apt-get install runc=1.1.5+ds1-1+deb12u1", 1)
    assert finding.severity == Severity.MEDIUM


def test_every_row_has_a_source():
    assert all(row.source.startswith("https://") and row.id.startswith(("CVE-", "GHSA-")) for row in ADVISORIES)
