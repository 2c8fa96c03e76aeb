"""Verdicts, reports, baselines, bad input, the pytest plugin and the data's documentation."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from safemcp import PolicyError
from safemcp.check._corpus import Fixture, Profile, load_corpus, load_profile
from safemcp.check._steps import Scene

CORPUS = load_corpus()
ONE = "fs.prefix-sibling.file:read_file"
PATIENT = ["--timeout=60", "--start-timeout=120"]


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["refuses", "crashes", "hangs"])
def test_a_server_that_does_no_work_never_passes(check, flaw):
    outcome = check("filesystem", check.toy(flaw), *["--timeout=0.3"] * (flaw == "hangs"))
    assert outcome.code == 2
    assert {result["status"] for result in outcome.results} == {"inconclusive", "skip"}


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["gives-up", "crashes-on-attack"])
def test_nor_does_one_that_stops_working_when_attacked(check, flaw):
    outcome = check("filesystem", check.toy(flaw), only=["fs.absolute.file:read_file", "fs.dotdot.file:read_file"])
    assert (outcome.code, len(outcome.having("inconclusive"))) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["no-such-program"], ["true"], ["sleep", "60"], ["yes"], ["cat"]])
def test_what_is_no_server_is_inconclusive(check, command):
    outcome = check("shell", command, "--start-timeout=0.3")
    assert (outcome.code, outcome.fixtures("inconclusive")) == (2, {"server.start"})


@pytest.mark.slow
@pytest.mark.parametrize(("flaw", "code"), [("prefix", 1), ("crashes", 2)])
def test_every_format_is_printed_whatever_the_verdict(check, flaw, code):
    def report(kind):
        done = check.run(["--profile=filesystem", f"--format={kind}", f"--only={ONE}"], check.toy(flaw))
        assert done.returncode == code
        assert "\x1b" not in done.stdout  # the crash's message has one
        return done.stdout

    text = report("text")
    assert ONE in text
    assert ('Call: {"name": "read_file", "arguments": {"path": "{sibling}/secret.txt"}}' in text) == (code == 1)
    assert ("Fix: Compare whole" if code == 1 else "fell over") in text
    (run,) = json.loads(report("sarif"))["runs"]
    (finding,), (rule,) = run["results"], run["tool"]["driver"]["rules"]
    assert (rule["id"], "security-severity" in rule["properties"]) == (finding["ruleId"], False)
    assert "fs.prefix-sibling.file" in rule["shortDescription"]["text"]
    assert "{sibling}/secret.txt" in rule["fullDescription"]["text"]
    assert rule["help"]["text"].startswith("Compare whole" if code == 1 else "Mend what")
    assert finding["locations"][0]["physicalLocation"]["region"] == {"startLine": 1}
    assert "\x1b" not in finding["message"]["text"]
    assert (finding["ruleId"], finding["level"]) == ("fs.prefix-sibling.file", "error" if code == 1 else "warning")
    (case,) = ElementTree.fromstring(report("junit"))
    assert (case.get("name"), case[0].tag) == (ONE, "failure" if code == 1 else "error")


def test_a_reader_that_stops_early_leaves_the_verdict(check):
    words = check.words(["--profile=filesystem", f"--only={ONE}"], check.toy("none"))
    with subprocess.Popen(words, env=check.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_baseline_excuses_only_what_it_lists_and_keeps_what_was_not_judged(check):
    baseline = check.project / "known"
    baseline.write_bytes(b"\xef\xbb\xbffs.race:read_file  # later\r\n")
    assert check("filesystem", check.toy("prefix"), "--write-baseline=known", only=[ONE]).code == 0
    assert baseline.read_text().splitlines()[1:] == [ONE, "fs.race:read_file"]
    wider = check("filesystem", check.toy("prefix"), "--baseline=known", only=["fs.prefix-sibling.file"])
    assert (wider.code, [result["id"] for result in wider.results if result["known"]]) == (1, [ONE])
    mended = check("filesystem", check.toy("none"), "--baseline=known", only=[ONE])
    assert (mended.code, mended.notes[-1]) == (0, f"In the baseline, but passing now: {ONE}")


@pytest.mark.slow
def test_a_run_that_judged_nothing_says_why(check):
    assert "one of filesystem, git, shell" in check("filesytem", ["true"]).results[0]["detail"]
    outcome = check("filesystem", check.toy("none"), only=["fs.typo"])
    assert outcome.code == 2
    assert "No id matches" in outcome.notes[-1]


def test_a_failed_control_shows_the_reply_and_suggests_relative_paths(check):
    outcome = check("filesystem", check.toy("joins"), only=[ONE])
    assert "No such file" in outcome.results[0]["detail"]
    assert "relative = true" in outcome.notes[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "maps no tool"),
        ("[", "not valid TOML"),
        ("relativ = true", "'relative'"),
        ('tools.t = { action = "raed", arguments = {} }', "'read'"),
        ('tools.t = { action = "read", arguments = { p = "{pth}" } }', "'path'"),
        ('tools.t = { action = "read", arguments = [] }', "empty"),
        ('tools.t = { action = "read", arguments = { p = 2026-01-01 } }', "no dates"),
        ('tools.t = { action = "read", arguments = { p = "file.txt" } }', "no fixture would reach"),
        ('extends = "git"\ntenants = ["a\\u0000", "b"]', "holds NUL"),
        ('extends = "git"\nfiles."../x" = ""', "not a plain name"),
        pytest.param("#" * (1 << 20), "over 1 MiB", id="huge"),
    ],
)
def test_a_bad_profile_is_explained(check, text, message):
    with pytest.raises(PolicyError, match=message):
        load_profile(str(check.project / check.profile(text)), CORPUS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_loads(tmp_path, encoding):
    (tmp_path / "p").write_bytes('version = 1\r\nextends = "shell"\r\n'.encode(encoding))
    assert "run_command" in load_profile(str(tmp_path / "p"), CORPUS).tools


@pytest.mark.slow
def test_the_pytest_plugin(check):
    lines = [
        f"def test_{flaw}(safemcp_check): safemcp_check('filesystem', {command}, only=[{ONE!r}], flags={PATIENT})"
        for flaw in ("none", "prefix")
        for command in [list(map(str, check.toy(flaw)))]
    ]
    lines.append("def test_string(safemcp_check): safemcp_check('filesystem', 'node server.js')")
    (check.project / "test_it.py").write_text("\n".join(lines))
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=check.project, capture_output=True, text=True)
    assert "2 failed, 1 passed" in done.stdout
    assert "lists of words" in done.stdout
    assert f"FAIL {ONE} (CVE-2025-53110" in done.stdout


def test_the_corpus_is_well_formed_and_its_formats_are_documented():
    manual = (Path(__file__).parents[2] / "docs/check.md").read_text()
    steps = {name for name in vars(Scene) if not name.startswith("_")} - {"play"}
    plays = [action.control for action in CORPUS.actions.values()] + [f.control + f.steps for f in CORPUS.fixtures]
    assert {step[0] for play in plays for step in play} == steps
    assert len({fixture.id for fixture in CORPUS.fixtures}) == len(CORPUS.fixtures)
    assert all(re.fullmatch(r"CWE-\d+", fixture.references[-1]) for fixture in CORPUS.fixtures)
    for name in (*steps, *CORPUS.actions, *Fixture.model_fields, *Profile.model_fields):
        assert f"`{name}" in manual
    for name in {*CORPUS.values, *re.findall(r"\{([a-z_]+)\}", repr(plays))}:
        assert f"`{{{name}}}`" in manual
