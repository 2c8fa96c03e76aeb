"""The pure parts of secrets: where one may go, who may use it, and its removal from a stream."""

import base64
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safemcp import Commands, Policy, PolicyError
from safemcp.core.egress.loan import Loan, Pair, read_pairs
from safemcp.core.egress.replacer import Replacer
from safemcp.core.egress.vault import Misplaced, Outgoing, Vault
from safemcp.core.policy.reach import Reach
from safemcp.core.policy.secrets import parse_secret

A, B = Pair(b"standinAAAAA", b"value/a+1234"), Pair(b"standinBBBBB", b"value-b-5678")
VAULT = Vault([parse_secret("A=a.test/v1"), parse_secret("B=b.test:8443")], {"A": A, "B": B})


def swap(host, port, target, value):
    return VAULT.swap(Outgoing(host, port, True, b"GET", target, [(b"Authorization", value)]))


@pytest.mark.parametrize(
    ("text", "canonical", "host"),
    [
        ("T=API.Example.org.", "T=api.example.org", "api.example.org:443"),
        ("T=example.org:443/a/b/", "T=example.org/a/b", "example.org:443"),
        ("T=[::1]:8080/", "T=[::1]:8080", "[::1]:8080"),
    ],
)
def test_a_secret_allows_its_host(text, canonical, host):
    policy = Policy(secrets=[text])
    assert (policy.secrets, policy.hosts, policy.offline().hosts) == ((canonical,), (host,), ())


@pytest.mark.parametrize(
    "text",
    ["ghp_value", "T=ghp_value", "=a.test", "T=", "T=*.a.test", "T=https://a.test", "T=a.test/../b", "T=a.test/a?b"],
)
def test_a_malformed_one_is_refused_and_not_repeated(text):
    with pytest.raises(PolicyError) as refusal:
        Policy(secrets=[text])
    assert "ghp_value" not in str(refusal.value)


def test_the_value_may_not_reach_commands_another_way(tmp_path):
    with pytest.raises(PolicyError, match="lies in a grant"):
        Policy(read=[tmp_path], secrets=["T=a.test"], secret_files={"T": tmp_path / "token"})
    with pytest.raises(PolicyError, match="Drop --env T"):
        Policy(secrets=["T=a.test"], commands=Commands(env=["T"]))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\xef\xbb\xbf  value-1234\r\n", None),
        ("value-1234".encode("utf-16"), "in UTF-8"),
        (b"# mine\nvalue-1234\n", "one line"),
        (b"export T=value-1234\n", "sets a variable"),
        (b"\n", "is empty"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content, problem):
    (tmp_path / "token").write_bytes(content)
    loan = Loan([parse_secret("T=a.test")], {"T": str(tmp_path / "token")}, {}, {}, {})
    if problem:
        with pytest.raises(PolicyError, match=problem):
            read_pairs(loan)
    else:
        assert read_pairs(loan)["T"].value == b"value-1234"


@pytest.mark.parametrize("value", ["SG.First_Part.Second-Part", "ya29.First/Second"])
def test_a_value_that_was_given_as_the_place_is_refused_and_not_repeated(value):
    with pytest.raises(PolicyError, match="is its value") as refusal:
        read_pairs(Loan([parse_secret(f"T={value}")], {}, {"T": value}, {}, {}))
    assert "first" not in str(refusal.value).lower()


def test_rules_and_principals_narrow_it(tmp_path):
    (tmp_path / "policy.toml").write_text("""
        version = 1
        secrets = ["A=a.test", "B=b.test"]
        principals = { all = {}, own = { secrets = ["C=c.test"] }, few = { hosts = ["a.test"] }, ruled = {} }
        rules = [
            { deny = ["secret"], secrets = ["A"], tools = ["!push"] },
            { deny = ["secret"], principals = ["ruled"] },
            { deny = ["connect"], hosts = ["b.test"], tools = ["offline"] },
        ]
    """)
    policy = Policy.load(tmp_path / "policy.toml")

    def names(principal, tool):
        return "".join(place.name for place in Reach(policy.for_principal(principal).for_tool(tool)).secrets)

    assert [names("all", tool) for tool in ("push", "run", "offline")] == ["AB", "B", ""]
    assert [names(principal, "push") for principal in ("own", "few", "ruled")] == ["C", "", ""]
    assert [place.name for place in Reach(policy.for_principal("all").for_no_tool()).secrets] == ["B"]


def test_a_rule_for_an_unknown_secret_is_an_error(tmp_path):
    (tmp_path / "p.toml").write_text(
        'version = 1\nsecrets = ["TOKEN=a.test"]\nrules = [{deny=["secret"], secrets=["TOKN"]}]'
    )
    with pytest.raises(PolicyError, match=r"p\.toml:3.*no secret TOKN"):
        Policy.load(tmp_path / "p.toml")


def test_one_hosts_stand_in_is_never_swapped_at_another():
    assert swap("a.test", 443, "/v1/x?y=/../", A.stand_in).headers == [(b"Authorization", A.value)]
    for host, port in (("b.test", 8443), ("a.test", 8443), ("sub.a.test", 443)):
        for value in (A.stand_in, A.stand_in + B.stand_in, b"Basic " + base64.b64encode(A.stand_in + b":")):
            with pytest.raises(Misplaced):
                swap(host, port, "/v1", value)


@pytest.mark.parametrize("length", range(12, 16))
def test_a_value_that_is_a_whole_basic_credential_is_swapped_as_it_is(length):
    pair = Pair(b"S" * length, b"v" * length)
    vault = Vault([parse_secret("T=a.test")], {"T": pair})
    request = Outgoing("a.test", 443, True, b"GET", "/", [(b"Authorization", b"Basic " + pair.stand_in)])
    assert vault.swap(request).headers == [(b"Authorization", b"Basic " + pair.value)]
    with pytest.raises(Misplaced):
        vault.swap(request._replace(host="b.test"))


@pytest.mark.parametrize(
    "headers",
    [
        [(b"User_Agent", A.stand_in)],
        [(b"X-Goog-Meta-Note", A.stand_in)],
        [(b"Cache-Control", A.stand_in)],
        [(b"Authorization", A.stand_in), (b"X-Original-URL", b"/v2")],
        [(b"Authorization", A.stand_in), (b"X_Rewrite_URL", b"/v2")],
    ],
)
def test_a_header_that_is_stored_or_changes_the_path_gets_nothing(headers):
    with pytest.raises(Misplaced):
        VAULT.swap(Outgoing("a.test", 443, True, b"PUT", "/v1", headers))


@pytest.mark.parametrize(
    "target",
    [
        *("/", "/v", "/v1x", "//v1", "/v1/..", "/v1/..;/x", "/v1/%252e%252e/x", "/v1/a\\..\\..", "/v1/%00"),
        *("/v1/%20../x", "/v1/%u002e%u002e/x", "/v1/%EF%BC%8E%EF%BC%8E/x"),
    ],
)
def test_a_path_outside_the_prefix_gets_nothing(target):
    with pytest.raises(Misplaced):
        swap("a.test", 443, target, A.stand_in)


@given(st.binary(max_size=5), st.binary(max_size=5), st.lists(st.integers(0, 80), max_size=6))
def test_the_value_is_removed_however_it_is_wrapped_and_cut(before, after, cuts):
    wrapped = base64.b64encode(before + A.value + after)
    answer = b" ".join([before, A.value, b"value%2Fa%2B1234", rb"value\/a+1234", wrapped])
    replacer = Replacer(swap("a.test", 443, "/v1", b"").removals)
    edges = [0, *sorted(cuts), len(answer) + 80]
    cleaned = b"".join(replacer.feed(answer[start:end]) for start, end in itertools.pairwise(edges))
    cleaned += replacer.finish()
    assert len(cleaned) == len(answer) and b"a+1234" not in cleaned and b"1234 " not in cleaned
    assert b"lue/a+12" not in base64.b64decode(cleaned[-len(wrapped) :])


def test_the_value_is_removed_from_base64_for_urls():
    pair = Pair(b"standinAAAAA", b"ab~cd?ef>ghi")
    swapped = Vault([parse_secret("T=a.test")], {"T": pair}).swap(Outgoing("a.test", 443, True, b"GET", "/", []))
    cleaned = Replacer(swapped.removals).whole(base64.urlsafe_b64encode(pair.value))
    assert base64.urlsafe_b64decode(cleaned) == pair.stand_in


def test_where_an_answer_is_cut_tells_nothing_about_the_value():
    right, wrong = (Replacer({A.value: A.stand_in}).feed(b"a line\nand a guess: " + end) for end in (b"val", b"xyz"))
    assert right == wrong
