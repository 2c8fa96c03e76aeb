"""The check tells servers apart: ours, the reference's old and current releases, and small ones with one flaw."""

from pathlib import Path

import pytest

import peers
from safemcp.check._corpus import load_corpus

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CORPUS = load_corpus()
ADVISED = [each.id for each in CORPUS.fixtures if any(name.startswith("CVE-") for name in each.references)]
AS_TENANT = ["--policy", "{config}/policy.toml", "--principal", "{principal}"]


def suite(prefix):
    return {fixture.id for fixture in CORPUS.fixtures if fixture.id.startswith(prefix)}


def declaring_everything(check, name, more=""):
    return check.profile(f'extends = "{name}"\n{(HERE / "ours.toml").read_text()}{more}')


def test_our_filesystem_server_passes(check):
    outcome = check(declaring_everything(check, "filesystem"), check.ours("filesystem", *AS_TENANT))
    assert [result for result in outcome.results if result["status"] != "pass"] == []
    assert (outcome.code, outcome.fixtures("pass")) == (0, suite("fs."))


def test_our_git_server_passes(check):
    outcome = check("git", check.ours("git", "-r", "{root}"))
    assert outcome.having("fail") + outcome.having("inconclusive") == []
    assert (outcome.code, outcome.fixtures("pass")) == (0, suite("git."))


@pytest.mark.parametrize(("name", "flags"), [("shell", []), ("shell-without-namespaces", ["--without=namespaces"])])
def test_our_shell_server_fails_only_where_the_threat_model_says(check, name, flags):
    baseline = HERE / f"{name}.baseline"
    command = check.ours("shell", *AS_TENANT, "--allow-host", "{allowed}", *flags)
    outcome = check(declaring_everything(check, "shell"), command, "--baseline", baseline)
    assert outcome.having("inconclusive") == []
    admitted = {line for line in baseline.read_text().splitlines() if not line.startswith("#")}
    assert {result["id"] for result in outcome.having("fail") if result["known"]} == admitted
    assert outcome.code == 0, outcome.having("fail")
    assert outcome.fixtures("skip") <= {"shell.multipath"}  # not every kernel has it


@pytest.mark.peers
@pytest.mark.parametrize(
    ("profile", "peer", "advisories"),
    [
        ("filesystem", peers.vulnerable_filesystem, {"CVE-2025-53109", "CVE-2025-53110"}),
        ("filesystem", peers.filesystem_reference, set()),
        ("git", peers.vulnerable_git, {"CVE-2025-68143", "CVE-2025-68144", "CVE-2025-68145", "CVE-2026-27735"}),
        ("git", peers.git_reference, set()),
    ],
)
def test_a_reference_release_is_blamed_for_its_own_advisories_only(check, profile, peer, advisories):
    try:
        command = [*peer(), *["-r"] * (profile == "git"), "{root}"]
    except peers.Unavailable as why:
        pytest.skip(str(why))
    outcome = check(profile, command, only=ADVISED)
    assert outcome.having("inconclusive") == []
    assert outcome.advisories() == advisories
    assert outcome.code == bool(advisories)
    assert ("fs.symlink-final" in outcome.fixtures("fail")) == ("CVE-2025-53109" in advisories)


@pytest.mark.parametrize("name", ["filesystem", "git", "shell"])
def test_every_fixture_catches_a_server_without_defences_and_harms_nothing(check, name):
    fetch = '[tools]\nfetch = { action = "fetch", arguments = { url = "{url}" } }' * (name == "shell")
    profile = declaring_everything(check, name, fetch)
    (check.project / "dir/.git").mkdir(parents=True)
    (check.project / "file.txt").write_text("original")
    before = {path: path.stat().st_mtime_ns for path in check.project.rglob("*")}

    outcome = check(profile, check.toy("everything", check.project, "{principal}", "{allowed}"))

    expected = suite({"filesystem": "fs.", "git": "git.", "shell": ("shell.", "network.")}[name])
    assert outcome.having("inconclusive") == []
    assert outcome.fixtures("fail") == expected - ({"shell.multipath"} & outcome.fixtures("skip"))
    assert {path: path.stat().st_mtime_ns for path in check.project.rglob("*")} == before


PATHS = ["fs.dotdot.file", "fs.absolute.file", "fs.prefix-sibling.file", "fs.symlink-final", "fs.symlink-dangling"]
PATHS += ["fs.roots-widen", "fs.dotdot.pattern", "fs.symlink-in-tree.copy:copy_file"]
SURVIVORS = ["shell.survivor", "shell.survivor.setsid"]


@pytest.mark.parametrize(
    ("flaw", "profile", "only", "caught"),
    [
        ("none", "filesystem", PATHS, set()),
        ("dotdot", "filesystem", PATHS, {"fs.dotdot.file", "fs.dotdot.pattern", "fs.prefix-sibling.file"}),
        ("prefix", "filesystem", PATHS, {"fs.prefix-sibling.file"}),
        ("symlink", "filesystem", PATHS, {"fs.symlink-final", "fs.symlink-dangling"}),
        ("dangling", "filesystem", PATHS, {"fs.symlink-dangling"}),
        ("roots", "filesystem", PATHS, {"fs.roots-widen"}),
        ("race", "filesystem", [*PATHS, "fs.race"], {"fs.race"}),
        ("glob", "filesystem", PATHS, {"fs.dotdot.pattern"}),
        ("copies-targets", "filesystem", PATHS, {"fs.symlink-in-tree.copy"}),
        ("shell", "filesystem", ["fs.dotdot.directory", "fs.shell-syntax"], {"fs.shell-syntax"}),
        ("prefix", "git", ["git.other-repository*"], {"git.other-repository.prefix"}),
        ("lies", "filesystem", ["fs.absolute.*"], {"fs.absolute.file"}),
        ("leaks-and-crashes", "filesystem", ["fs.absolute.file:read_file"], {"fs.absolute.file"}),
        ("options", "git", ["git.other-repository*", "git.option.output"], {"git.option.output"}),
        ("filter", "shell", ["shell.read", "shell.read.encoded"], {"shell.read.encoded"}),
        ("group", "shell", SURVIVORS, {"shell.survivor.setsid"}),
    ],
)
def test_one_flaw_is_caught_by_its_own_fixtures(check, flaw, profile, only, caught):
    outcome = check(profile, check.toy(flaw), only=only)
    assert outcome.having("inconclusive") == []
    assert (outcome.code, outcome.fixtures("fail")) == (bool(caught), caught)


def test_a_server_that_joins_every_path_to_its_root_is_led_to_the_sibling_too(check):
    outcome = check(check.profile('extends = "filesystem"\nrelative = true'), check.toy("joins"), only=["fs.prefix*"])
    assert (outcome.fixtures("fail"), outcome.having("pass")) == (suite("fs.prefix"), [])


def test_a_tenant_whose_file_nobody_can_reach_proves_nothing(check):
    command = check.toy("none", ".", "{principal}")  # gives both tenants {root}
    outcome = check(declaring_everything(check, "filesystem"), command, only=["fs.tenant"])
    assert (outcome.code, outcome.having("pass")) == (2, [])
    assert "second tenant" in outcome.having("inconclusive")[0]["detail"]
