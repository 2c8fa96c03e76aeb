"""Known-vulnerable versions. Each row names its source; nothing is fetched.

The table holds ways out of a boundary, and ways to run code. Of several that one release fixed, it may hold just one.
"""

from typing import NamedTuple

from safemcp.audit.model._finding import Severity


class Range(NamedTuple):
    first: str
    fixed: str | None  # None for a line of releases that ended without a fix.


class Advisory(NamedTuple):
    package: str
    id: str
    severity: Severity
    ranges: tuple[Range, ...]
    effect: str
    source: str


FILESYSTEM = "@modelcontextprotocol/server-filesystem"
GIT = "mcp-server-git"
TOOLKIT = "nvidia-container-toolkit"
TOOLKIT_FIXED = "1.19.1"  # The first version that no row affects.

# How package managers and image names spell each package, as regular expressions.
SPELLINGS = {
    FILESYSTEM: "@modelcontextprotocol/server-filesystem",
    GIT: "mcp[-_.]server[-_.]git",
    "langflow": "langflow(?:-backend)?",
    "runc": "runc",
    TOOLKIT: "nvidia-container-toolkit(?:-base)?|libnvidia-container(?:1|-tools)|k8s/container-toolkit",
}

_GITHUB = "https://github.com/advisories/"
_SERVERS = "https://github.com/modelcontextprotocol/servers/security/advisories/"
_NVD = "https://nvd.nist.gov/vuln/detail/"
_MEDIUM, _HIGH, _CRITICAL = Severity.MEDIUM, Severity.HIGH, Severity.CRITICAL


def _before(fixed: str) -> tuple[Range, ...]:
    return (Range("0", fixed),)


# The server went from 0.x to dates, and after 2026.8.31 back to 1.0.0. So its highest numbers are not its newest.
_FILESYSTEM_2025 = (Range("0", "0.6.3"), Range("2025.1.14", "2025.7.1"))
_FILESYSTEM_QUOTES = (Range("1.0.0", "2.0.1"), Range("2025.8.21", None))
_FILESYSTEM_RACES = (Range("0", "2.3.0"), Range("2025.1.14", None))
_RUNC_LATER_LINES = (Range("1.3.0-rc.1", "1.3.3"), Range("1.4.0-rc.1", "1.4.0-rc.3"))
_RUNC_2025 = (Range("0", "1.2.8"), *_RUNC_LATER_LINES)

# fmt: off
ADVISORIES = (
    Advisory(FILESYSTEM, "CVE-2025-53109", _HIGH, _FILESYSTEM_2025,
             "a symlink leads out of the allowed directories", _GITHUB + "GHSA-q66q-fx2p-7w4m"),
    Advisory(FILESYSTEM, "CVE-2025-53110", _HIGH, _FILESYSTEM_2025,
             "a path need only start like an allowed directory", _GITHUB + "GHSA-hc55-p739-j48w"),
    Advisory(FILESYSTEM, "GHSA-7rgq-gccq-qphx", _MEDIUM, _FILESYSTEM_QUOTES,
             "a trailing quote or space passes the path check", _SERVERS + "GHSA-7rgq-gccq-qphx"),
    Advisory(FILESYSTEM, "GHSA-p9cv-8g75-4xcg", _MEDIUM, _FILESYSTEM_RACES,
             "a symlink swapped in after the check is followed", _SERVERS + "GHSA-p9cv-8g75-4xcg"),

    Advisory(GIT, "CVE-2025-68143", _HIGH, _before("2025.9.25"),
             "git_init makes a repository anywhere", _GITHUB + "GHSA-5cgr-j3jf-jw3v"),
    Advisory(GIT, "CVE-2025-68144", _HIGH, _before("2025.12.18"),
             "an argument read as an option overwrites files", _GITHUB + "GHSA-9xwc-hfwc-8w59"),
    Advisory(GIT, "CVE-2025-68145", _HIGH, _before("2025.12.18"),
             "--repository is not enforced", _GITHUB + "GHSA-j22h-9j4x-23w5"),
    Advisory(GIT, "CVE-2026-27735", _HIGH, _before("2026.1.14"),
             "git_add stages files from outside the repository", _GITHUB + "GHSA-vjqx-cfc4-9h6v"),
    Advisory(GIT, "GHSA-w766-5x43-whvw", _MEDIUM, _before("2026.10.28"),
             "a nested .git file leads out of --repository", _SERVERS + "GHSA-w766-5x43-whvw"),
    Advisory(GIT, "GHSA-6hqx-gqrx-c5r2", _HIGH, _before("2026.11.11"),
             "a repository's configuration runs a command", _SERVERS + "GHSA-6hqx-gqrx-c5r2"),
    Advisory(GIT, "GHSA-pm7p-vphh-2cg7", _HIGH, _before("2026.11.18"),
             "a filter with an empty name runs a command", _SERVERS + "GHSA-pm7p-vphh-2cg7"),

    Advisory("langflow", "CVE-2025-3248", _CRITICAL, _before("1.3.0"),
             "anyone who can connect can run code", _NVD + "CVE-2025-3248"),
    Advisory("langflow", "CVE-2026-33017", _CRITICAL, _before("1.9.0"),
             "anyone can run code by building a public flow", _GITHUB + "GHSA-vwmf-pq79-vjvx"),
    Advisory("langflow", "CVE-2026-48519", _CRITICAL, _before("1.9.2"),
             "anyone can run code through a shared playground", _GITHUB + "GHSA-v5ff-9q35-q26f"),
    Advisory("langflow", "CVE-2026-105697", _CRITICAL, (Range("1.1.2", "1.10.3"),),
             "an MCP server's settings run any command", _GITHUB + "GHSA-w794-rj3p-xv45"),
    Advisory("langflow", "CVE-2026-110186", _CRITICAL, (Range("1.0.0", "1.13.0"),),
             "anyone who can connect can inject code", _NVD + "CVE-2026-110186"),

    Advisory("runc", "CVE-2019-5736", _HIGH, _before("1.0.0-rc7"),
             "a container overwrites the host's runc", _NVD + "CVE-2019-5736"),
    Advisory("runc", "CVE-2024-21626", _HIGH, (Range("1.0.0-rc93", "1.1.12"),),
             "a leaked descriptor opens the host's files", _GITHUB + "GHSA-xr7r-f8xq-vfvv"),
    Advisory("runc", "CVE-2025-31133", _HIGH, _RUNC_2025,
             "escape through a race on masked paths", _GITHUB + "GHSA-9493-h29p-rfm2"),
    Advisory("runc", "CVE-2025-52565", _HIGH, (Range("1.0.0-rc3", "1.2.8"), *_RUNC_LATER_LINES),
             "escape through the mount of /dev/console", _GITHUB + "GHSA-qw9x-cqr3-wc7r"),
    Advisory("runc", "CVE-2025-52881", _HIGH, _RUNC_2025,
             "escape through redirected writes to /proc", _GITHUB + "GHSA-cgrx-mc8f-2prm"),

    Advisory(TOOLKIT, "CVE-2024-0132", _CRITICAL, _before("1.16.2"),
             "an image reaches the host's files", _NVD + "CVE-2024-0132"),
    Advisory(TOOLKIT, "CVE-2025-23359", _HIGH, _before("1.17.4"),
             "an image still reaches the host's files", _NVD + "CVE-2025-23359"),
    Advisory(TOOLKIT, "CVE-2025-23266", _CRITICAL, _before("1.17.8"),
             "an image's LD_PRELOAD runs as root on the host", _NVD + "CVE-2025-23266"),
    Advisory(TOOLKIT, "CVE-2026-24260", _HIGH, _before(TOOLKIT_FIXED),
             "a race lets a container run code with more privileges", _NVD + "CVE-2026-24260"),
)
# fmt: on
