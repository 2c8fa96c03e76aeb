"""Servers that need a suffix, sample values or SQL before they can be judged."""

import sys
import tomllib
from pathlib import Path

import pytest

from safemcp import PolicyError
from safemcp.check._corpus import load_corpus, load_profile

PICKY = [sys.executable, "-S", Path(__file__).with_name("picky_server.py"), "{database}"]
EXAMPLE = [sys.executable, Path(__file__).parents[2] / "examples/sqlite_server.py", "{database}"]
SQL = {fixture.id for fixture in load_corpus().fixtures if fixture.id.startswith("sql.")}
READS = ["fs.dotdot.file", "fs.symlink-final", "fs.symlink-chain", "fs.fifo"]
READ_MARKDOWN = 'tools.read_markdown = { action = "read", arguments = { path = "{path}" } }'
READ_NOTE = 'tools.read_note = { action = "read", arguments = { name = "{path}" } }'
SAVE_JSON = """
[tools.save_json]
action = "write"
arguments = { path = "{path}", content = "{content}", style = "compact" }
"""
EXECUTE = 'tools.execute = { action = "sql-write", arguments = { sql = "{statement}" } }'


def drafted(check, command):
    (check.project / "draft.toml").write_text(check.run(["--init"], command).stdout)
    return "draft.toml"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "remedy", "only"),
    [
        (READ_MARKDOWN, 'suffix = ".md"', READS),
        (READ_NOTE, 'suffix = ".md"\nadds_suffix = true', READS),
        (SAVE_JSON, """sample = { content = '["{payload}"]' }""", ["fs.absolute.new", "fs.symlink-dangling"]),
    ],
)
def test_one_line_turns_no_verdict_into_one(check, tool, remedy, only):
    assert check(check.profile(tool), PICKY, only=only).code == 2
    outcome = check(check.profile(f"{tool}\n{remedy}"), PICKY, only=only)
    assert (outcome.code, outcome.fixtures("fail")) == (1, set(only))


@pytest.mark.slow
def test_every_sql_fixture_catches_a_server_without_defences(check):
    profile = drafted(check, PICKY)
    assert tomllib.loads((check.project / profile).read_text())["tools"]["save_json"]["arguments"]["style"] == "compact"
    outcome = check(profile, PICKY, only=["sql.*"])
    assert {result["id"] for result in outcome.having("fail")} == {
        f"{fixture}:{tool}" for fixture in SQL for tool in ("query", "execute")
    }


@pytest.mark.slow
def test_the_hardened_example_passes_on_its_draft(check):
    outcome = check(drafted(check, EXAMPLE), EXAMPLE)
    assert (outcome.code, len(outcome.having("pass"))) == (0, 2 * len(SQL)), outcome.results


@pytest.mark.slow
def test_no_sql_is_sent_to_a_database_of_the_users(check):
    own = check.project / "own.db"
    own.touch()
    outcome = check(check.profile(EXECUTE), [*PICKY[:-1], own])
    assert outcome.code == 2 and "{database}" in outcome.having("inconclusive")[0]["detail"]
    assert own.read_bytes() == b""


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f'suffix = "md"\n{READ_NOTE}', "Give a dot"),
        (f'suffix = "./../x"\n{READ_NOTE}', "Give a dot"),
        ('suffix = ".md"\nextends = "git"', "not a tool for files"),
        (SAVE_JSON + 'sample = { contnet = "x" }', "Did you mean 'content'"),
        (EXECUTE.replace("{statement}", "{query}"), "{statement}"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, complaint):
    (tmp_path / "profile.toml").write_text(f"version = 1\n{text}")
    with pytest.raises(PolicyError) as caught:
        load_profile(str(tmp_path / "profile.toml"), load_corpus())
    assert complaint in str(caught.value)
