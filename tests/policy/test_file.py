import dataclasses
import json
import re
import shutil
import tomllib
from pathlib import Path

import jsonschema
import pytest

from safemcp import AccessDenied, CommandLine, Commands, Policy, PolicyError, Root
from safemcp.cli import main

DOCS = Path(__file__).parents[2] / "docs"
FIXTURE = Path(__file__).resolve().parents[1] / "release/0.1.0/policy"
HASH = "sha256:" + "ab" * 32


@pytest.fixture
def file(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy") / "policy.toml"


def test_version_1_keeps_its_meaning():
    policy = Policy.load(FIXTURE / "policy.toml")
    assert dataclasses.replace(policy, principals=(), rules=()) == Policy(
        read=[FIXTURE / "shared"],
        write=[FIXTURE / "work"],
        deny=[".env*"],
        unprotect=[".vscode/**"],
        without=["openat2"],
        hosts=["example.org", "*.example.com:8443"],
        tools=["read_*", "write_file"],
        max_rate=100,
        commands=Commands(
            env=["CI=1", "EDITOR"],
            timeout=30,
            max_memory=512 << 20,
            max_processes=None,
            max_file_size=4096,
            git_write=True,
        ),
        sealed=[FIXTURE / "policy.toml"],
        http_names=["mcp.example.com"],
        http_origins=["https://app.example.com"],
    )
    proofs = policy.principals[0].tokens, policy.principals[0].subjects
    assert proofs == (("00112233445566778899aabbccddeeff" * 2,), ("ada@example.com",))
    ada, bob = map(policy.for_principal, ("ada", "bob"))
    assert (ada.read, ada.write, ada.deny) == ((), (f"{FIXTURE}/tenants/ada",), (".env*", "*.clé"))
    assert (ada.hosts, ada.tools, ada.max_rate) == ((), ("*",), 5)
    assert dataclasses.replace(bob, principals=policy.principals, rules=policy.rules) == policy
    assert [rule.name for rule in ada.for_tool("delete_path").rules] == ["policy.toml:43"]
    assert [rule.name for rule in bob.for_tool("write_file").rules] == ["policy.toml:43"]
    assert [dataclasses.astuple(rule) for rule in bob.for_tool("delete_path").rules] == [
        ("keep the records", ("delete",), (), (), ("records",), (), ()),
        ("policy.toml:43", ("connect",), (), (), (), ("admin.example.com",), ()),
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_editors_save_them(file, encoding, newline):
    expected, text = Policy.load(file), file.read_text("utf-8")
    file.write_text(text, encoding, newline=newline)
    assert Policy.load(file) == expected
    file.write_text(text.replace("max_rate = 5", "max_rat = 5"), encoding, newline=newline)
    with pytest.raises(PolicyError, match=r"policy\.toml:32: principals\.ada\.max_rat: unknown key"):
        Policy.load(file)


@pytest.mark.parametrize(
    ("text", "place", "clue"),
    [
        ("wirte = []", "2: wirte", "Did you mean 'write'?"),
        ('write = "work"', "2: write", "list"),
        ('write = [\n"work",\n"absent",\n]', "4: write[1]", "no directory"),
        ('read = ["work"]\nwrite = ["work/"]', "3: write[0]", "read-only too"),
        ('read = [""]', "2: read[0]", "at least 1"),
        ('deny = ["a", "!b"]', "2: deny[1]", "negated"),
        ('hosts = ["https://example.org/simple"]', "2: hosts[0]", "it is a URL"),
        ('hosts = ["!example.org"]', "2: hosts[0]", "use a rule"),
        ('without = ["landlok"]', "2: without[0]", "'landlock'"),
        ("max_rate = true", "2: max_rate", "integer"),
        ("[commands]\ntimeout = nan", "3: commands.timeout", "than"),
        ('[commands]\nmax_memory = "lots"', "3: commands.max_memory", "512M"),
        ('[commands]\nmax_memory = "0.5"', "3: commands.max_memory", "whole number"),
        ('[commands]\nmax_memory = "999999999T"', "3: commands.max_memory", "whole number"),
        ('[commands]\nenv = ["=x"]', "3: commands.env[0]", "NAME"),
        ('[commands]\nwrite = ["work"]', "3: commands.write", "above the first [table]"),
        ("[http]\norigin = []", "3: http.origin", "'origins'"),
        ('[principals."a b"]', "2: principals.a b", "pattern"),
        ('[principals.a]\ntokens = ["hunter2"]', "3: principals.a.tokens[0]", "safemcp token"),
        (
            f'[principals.a]\ntokens = ["{HASH}"]\n[principals.b]\ntokens = ["{HASH}"]',
            "5: principals.b.tokens[0]",
            "a has",
        ),
        ('[[rules]]\ndeny = ["read"]\n[[rules]]\nname = "x"', "4: rules[1].deny", "required"),
        ('[[rules]]\ndenny = ["read"]', "3: rules[0].denny", "'deny'"),
        ('[[rules]]\ndeny = ["remove"]', "3: rules[0].deny[0]", "'delete'"),
        ('[[rules]]\ndeny = ["read"]\npaths = []', "4: rules[0].paths", "at least 1"),
        ('[[rules]]\ndeny = ["connect"]\npaths = ["a"]', "4: rules[0].paths", "of its own"),
        ('[[rules]]\ndeny = ["connect"]\nhosts = ["!a.org"]', "4: rules[0].hosts[0]", "!a.org"),
        ('[principals.ada]\n[[rules]]\ndeny = ["read"]\nprincipals = ["adda"]', "5: rules[0].principals", "'ada'"),
        ('[rules]\ndeny = ["read"]', "2: rules", "list"),
        ("write = [\u201cwork\u201d]", "2: not valid TOML", "straight quotes"),
        ("deny\xa0= []", "2: not valid TOML", "NO-BREAK SPACE"),
        ("deny = []\ndeny = []\n", "3: not valid TOML", "overwrite"),
        ('deny = ["cl\udce9"]', "2: this is not UTF-8", "Save the file as UTF-8"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_key(file, text, place, clue):
    file.write_text(f"version = 1\n{text}\n", "utf-8", "surrogateescape")
    with pytest.raises(PolicyError) as caught:
        Policy.load(file)
    assert caught.value.reason.startswith(f"{file}:{place}")
    assert clue in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "clue"),
    [("", ":1: version: it is missing"), ("\nversion = 2", ":2: version: .* not 2"), ("#" * 300_000, "over 256 KiB")],
    ids=["empty", "later", "large"],
)
def test_a_file_that_is_no_policy(file, text, clue):
    file.write_text(text)
    with pytest.raises(PolicyError, match=clue):
        Policy.load(file)
    for path in (file.parent, file.with_name("absent")):
        with pytest.raises(PolicyError, match="cannot read it"):
            Policy.load(path)


def test_each_of_many_rules_is_named_by_its_line(file):
    file.write_text("version = 1\n" + '[[rules]]\ndeny = ["read"]\n' * 5000)
    assert Policy.load(file).rules[-1].name == "policy.toml:10000"


def test_the_published_schema_is_current_and_accepts_the_documented_examples(file, capsys):
    assert main(["schema"]) == 0
    published = (DOCS / "policy.schema.json").read_text()
    assert published == capsys.readouterr().out
    schema = json.loads(published)
    examples = re.findall(r"```toml\n(.*?)```", (DOCS / "policy.md").read_text(), re.DOTALL)
    assert examples
    for text in (file.read_text("utf-8"), *examples):
        jsonschema.validate(tomllib.loads(text), schema)
        file.write_text(text, "utf-8")
        assert Policy.load(file).write
    for bad in ({}, {"version": 1, "wirte": []}, {"version": 1, "rules": [{"deny": ["remove"]}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(bad, schema)


def from_flags(*argv):
    parser = CommandLine("test", "", commands=True)
    return parser.policy(parser.parse_args([*map(str, argv)]))


def test_flags_add_to_the_file(file, tmp_path):
    flags = [tmp_path, "--policy", file, "--deny", "x", "--allow-host", "a.org", "--env", "A", "--timeout", "5"]
    bob, ada = (from_flags(*flags, "--principal", name) for name in ("bob", "ada"))
    assert (bob.write, bob.deny) == ((str(tmp_path), f"{file.parent}/work"), ("x", ".env*"))
    assert bob.hosts == ("a.org", "example.org", "*.example.com:8443")
    assert (bob.commands.env, bob.commands.timeout, bob.commands.max_file_size) == (("CI=1", "EDITOR", "A"), 5, 4096)
    assert (ada.write, ada.hosts, ada.deny) == ((f"{file.parent}/tenants/ada",), (), ("x", ".env*", "*.clé"))


def test_flags_that_do_not_fit_the_file(file, capsys):
    for flags, clue in (
        ([], "--principal: ada, bob"),
        (["--principal", "adda"], "Did you mean 'ada'?"),
        (["--principal", "bob", "--read-only", file.parent / "work"], "both as read-only and as writable"),
    ):
        with pytest.raises(SystemExit):
            from_flags("--policy", file, *flags)
        assert clue in capsys.readouterr().err


def test_a_server_may_redefine_a_flag(tmp_path):
    parser = CommandLine("test", "", conflict_handler="resolve")
    parser.add_argument("--repository", "--write", action="append")
    args = parser.parse_args([str(tmp_path), "--write", "other"])
    assert (parser.policy(args).write, args.repository) == ((str(tmp_path),), ["other"])


@pytest.mark.parametrize("given", ["conf/policy.toml", "linked/policy.toml", "alias.toml"])
def test_the_file_cannot_be_changed_by_any_of_its_names(tmp_path, given):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/policy.toml").write_text(text := f'version = 1\nwrite = ["{tmp_path}"]\nunprotect = ["**"]')
    (tmp_path / "linked").symlink_to("conf")
    (tmp_path / "alias.toml").symlink_to("conf/policy.toml")
    with Root(Policy.load(tmp_path / given)) as root:
        root.write_text("conf/other", "x")
        for act in (
            lambda: root.write_text(given, ""),
            lambda: root.write_text("conf/policy.toml", "", append=True),
            lambda: root.chmod(given, 0o777),
            lambda: root.remove(given),
            lambda: root.remove("conf", recursive=True),
            lambda: root.rename(given.partition("/")[0], "moved"),
        ):
            with pytest.raises(AccessDenied):
                act()
    assert (tmp_path / given).read_text() == text
