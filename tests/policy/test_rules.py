import errno
import pickle

import pytest

from safemcp import AccessDenied, ConfinementError, Policy, PolicyError, Root
from safemcp.core.policy.grants import Grant, find_grants, own_code
from safemcp.core.policy.names import HIDDEN, PROTECTED
from safemcp.core.policy.rules import Rules
from safemcp.core.text import printable

APP = Grant("/srv/app", "/link/app", True)


def verdict(rules, path, effect="write"):
    refusal = rules.refusal(path if path.startswith("/") else f"/srv/app/{path}", effect)
    return refusal and refusal.code


def test_every_built_in_name_holds_at_any_depth():
    rules = Rules(Policy(), [APP])
    for form in ("{}", "a/b/{}", "{}/below"):
        assert {verdict(rules, form.format(name)) for name in PROTECTED} == {"protected"}
        assert {verdict(rules, form.format(name), "read") for name in PROTECTED} == {None}
        assert {verdict(rules, form.format(name), "read") for name in HIDDEN} == {"hidden"}


@pytest.mark.parametrize(
    "path",
    [
        *(".GIT/x", ".git./x", ".git ", ".g\u200cit/x", "\ufeff.git", "\uff0egit", ".ba\u017fhrc", ".\u212airo"),
        *(".Config/FISH/x", ".claude/worktrees/w/.git", ".claude/worktrees/w/.claude/settings.json"),
    ],
)
def test_variants_are_protected(path):
    assert verdict(Rules(Policy(), [APP]), path) == "protected"


@pytest.mark.parametrize("path", [".gitignore", ".github/x", "a.git", ".env", ".config/x", ".claude/worktrees/w/a.py"])
def test_ordinary_names_are_not(path):
    assert verdict(Rules(Policy(), [APP]), path) is None


@pytest.mark.parametrize(
    ("glob", "denied", "allowed"),
    [
        (".env*", ".env a/.env.local .ENV .env/x", "a.env"),
        ("secrets/", "secrets a/secrets/b", "secrets2"),
        ("secrets/**", "secrets/a x/secrets/a/b", "other/a"),
        ("**/*.{pem,key}", "a.pem d/a.KEY", "a.pub"),
        ("./a/b", "a/b a/b/c", "x/a/b"),
        ("/a", "a", "x/a"),
        ("/srv/app/a", "a/b", "x/a"),
        ("/link/app/a", "a/b", "x/a"),
        ("~/a", "a", "x/a"),
        ("app", "app", "a"),
        ("caf\u00e9", "cafe\u0301 CAF\u00c9", "cafe"),
        ("stra?e", "straße", "strasse"),
        ("[[:upper:]]*", "Abc", "abc"),
        ("[!a-z]*", "Abc 1", "abc"),
    ],
)
def test_deny(glob, denied, allowed, monkeypatch):
    monkeypatch.setenv("HOME", "/srv/app")
    rules = Rules(Policy(deny=[glob], unprotect=["**"]), [APP])
    for effect in ("read", "write", "delete"):
        assert {verdict(rules, path, effect) for path in denied.split()} == {"denied"}
        assert verdict(rules, allowed, effect) is None


@pytest.mark.parametrize("glob", [".vscode", ".vscode/", ".vscode/**", "./.vscode", "/srv/app/.vscode", "**/.vscode/*"])
def test_unprotect(glob):
    rules = Rules(Policy(unprotect=[glob]), [APP])
    assert [verdict(rules, path) for path in (".vscode/tasks.json", ".git/config")] == [None, "protected"]


@pytest.mark.parametrize("glob", ["!a", "a/!(b)", "../a", "/", ".", "./", "a/./b", "[[:nope:]]", "{a,b}" * 20])
@pytest.mark.parametrize("key", ["deny", "unprotect"])
def test_a_rule_that_could_not_work_is_an_error(key, glob):
    with pytest.raises(PolicyError) as caught:
        Rules(Policy(**{key: [glob, "fine"]}), [APP])
    assert caught.value.code == "bad-glob"
    assert repr(glob) in caught.value.reason


def test_narrowing_never_widens():
    rules = Rules(Policy(deny=["./a/key"]), [APP, Grant("/srv/app/a/ro", "/srv/app/a/ro", False)])
    narrow = rules.narrowed([Grant(path, path, True) for path in ("/srv/app/a", "/srv/app/a/ro/x", "/etc")])
    expected = {"a/f": None, "b": "outside", "/etc/x": "outside", "a/key": "denied", "a/ro/x/f": "read-only"}
    assert {path: verdict(narrow, path) for path in expected} == expected
    assert [verdict(each, "a", "delete") for each in (narrow, rules)] == ["pinned", "pinned"]
    assert verdict(rules.narrowed([Grant("/srv/app/b", "/srv/app/b", True)]), "b", "delete") == "pinned"
    assert verdict(rules, "b", "delete") is None
    assert rules.narrowed([Grant("/", "/", True)]).grants == rules.grants
    assert verdict(rules.narrowed([]), "a") == "no-grant"
    assert verdict(rules.limited_to(["read"]).limited_to(["write"]), "b") == "undeclared"


def test_our_own_code_is_sealed_whatever_the_policy_says():
    rules = Rules(Policy(unprotect=["**"]), [Grant("/", "/", True)], own_code())
    assert verdict(rules, own_code.__code__.co_filename) == "sealed"


def test_a_writable_grant_inside_a_read_only_one():
    rules = Rules(Policy(), [APP, Grant("/", "/", False), Grant("/srv", "/srv", False)])
    assert [verdict(rules, path) for path in ("a", "/srv/app2", "/a")] == [None, "read-only", "read-only"]


@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ({"read": "/srv"}, "not-a-list", "read=['/srv']"),
        ({"deny": None}, "not-a-list", "must be a list"),
        ({"write": [""]}, "bad-value", "non-empty"),
        ({"write": ["a\0"]}, "bad-value", "NUL"),
        ({"deny": [1]}, "bad-value", "deny holds 1"),
        ({"without": ["landlok"]}, "unknown-layer", "Did you mean 'landlock'"),
        ({"read": [f"{__file__}.missing"]}, "missing-grant", "No such file"),
        ({"write": [__file__]}, "not-a-directory", "grant a directory"),
    ],
)
def test_bad_policies(options, code, text):
    with pytest.raises(PolicyError) as caught:
        find_grants(Policy(**options))
    assert caught.value.code == code
    assert text in str(caught.value)


def test_read_only_roots(tmp_path):
    with pytest.raises(PolicyError, match="contradicts"):
        Root(Policy(write=[tmp_path]), read_only=True)
    with Root(tmp_path, read_only=True) as root, pytest.raises(AccessDenied, match="--write"):
        root.write_text("a", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [AccessDenied, ConfinementError, PolicyError])
def test_errors_survive_pickling(kind):
    error = kind("code", "reason", "remedy")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.code, str(copy)) == (kind, "code", str(error))
    assert kind is not AccessDenied or copy.errno == errno.EACCES


def test_a_callers_text_cannot_forge_a_line_or_break_the_encoding():
    assert printable("a\n\x1b\udcff\ud800\x9b\u202e").encode() == rb"a\x0a\x1b\xff\ud800\u009b\u202e"


@pytest.mark.parametrize(
    ("glob", "name"), [("key.*", "key."), ("cafe*", "cafe\u0301"), ("my *", "my "), (r"a\.", "a.")]
)
def test_folding_does_not_lift_a_rule_from_a_name_that_it_matches(tmp_path, glob, name):
    (tmp_path / name).write_text("secret")
    with Root(Policy(read=[tmp_path], deny=[glob])) as root, pytest.raises(AccessDenied, match="denied path"):
        root.read_text(name)


@pytest.mark.parametrize("path", ["opencode.json", "a/OpenCode.JSONC", "crush.json.", "app.code-workspace", ".qwen/x"])
def test_the_settings_of_agents_are_protected_but_not_in_a_package(path):
    rules = Rules(Policy(), [APP])
    assert verdict(rules, path) == verdict(rules, f"site-packages/{path.removeprefix('a/')}") == "protected"
    assert verdict(rules, f"node_modules/a/{path}") is verdict(rules, f".venv/lib/site-packages/a/{path}") is None
