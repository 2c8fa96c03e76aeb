"""Public hosts, the upstream proxy, published ports and sockets, as flags, keys and variables."""

import base64
import dataclasses
import socket

import pytest

from safemcp import CommandLine, Commands, Policy, PolicyError, Root
from safemcp.cli import main
from safemcp.core.confine.isolation import policy_for_isolated
from safemcp.core.policy.hosts import ANY_PUBLIC, Hosts
from safemcp.core.policy.reach import Reach
from safemcp.core.policy.upstream import Upstream, find_upstreams, parse_upstream


def from_flags(*argv):
    line = CommandLine("test", "", commands=True)
    return line.policy(line.parse_args([*map(str, argv)]))


@pytest.fixture
def write(tmp_path):
    (tmp_path / "work").mkdir()

    def write(text):
        (tmp_path / "policy.toml").write_text(f"version = 1\n{text}\n")
        return tmp_path / "policy.toml"

    return write


def test_public_hosts_are_every_name_and_public_address_on_any_port():
    hosts = Hosts(Policy(public_hosts=True, hosts=["10.0.0.5:81"]).host_patterns)
    assert all(hosts.match(host, 81) for host in ("a.test", "1.2.3.4", "2600::1", "10.0.0.5"))
    private = ("localhost", "a.localhost", "127.1", "10.0.0.6", "169.254.0.1", "::ffff:10.0.0.6", "fe80::1", "a..b")
    assert not any(hosts.match(host, 81) for host in private)
    assert hosts.allows_address("1.2.3.4", 81) and not hosts.allows_address("1.2.3.4", 81, own=True)


def test_the_pattern_for_public_hosts_cannot_be_given_as_a_host(write):
    for make in (lambda: Policy(hosts=[ANY_PUBLIC]), lambda: Policy.load(write(f'hosts = ["{ANY_PUBLIC}"]'))):
        with pytest.raises(PolicyError, match="--allow-public-hosts"):
            make()


def test_a_tools_hosts_narrow_public_hosts():
    policy = Policy(public_hosts=True, commands=Commands(publish=[3000]))
    declared = ["a.test", "*.b.test:81", "10.0.0.5", "localhost:81"]
    assert Reach(policy, declared).allowed == ("a.test", "*.b.test:81")
    for hosts, expected in ((None, (ANY_PUBLIC,)), (["a.test"], ("a.test",)), ((), ())):
        own = policy_for_isolated(policy, "tool", ["connect"], hosts)
        assert (own.host_patterns, own.commands.publish) == (expected, ())


def test_a_principal_with_its_own_hosts_does_not_inherit_public_hosts(write):
    tables = "a = {}\nb = {hosts = []}\nc = {hosts = [], public_hosts = true}\nd = {public_hosts = false}"
    policy = Policy.load(write(f"public_hosts = true\n[principals]\n{tables}"))
    assert [policy.for_principal(name).public_hosts for name in "abcd"] == [True, False, True, False]


def test_why_knows_public_hosts_and_rules_narrow_them(write, capsys):
    file = write('public_hosts = true\nrules = [{deny = ["connect"], hosts = ["*.b.test"]}]')
    ask = ["why", "--policy", str(file), "--effect", "connect"]
    assert [main([*ask, host]) for host in ("a.test:22", "x.b.test", "10.0.0.5")] == [0, 1, 1]
    assert "rule: public hosts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "where", "login"),
    [
        ("proxy.test:3128", ("proxy.test", 3128), b""),
        (' "HTTP://Proxy.test/"\r', ("proxy.test", 80), b""),
        ("http://DOM%5Cme:p%40ss@[::1]:8080/", ("::1", 8080), b"DOM\\me:p@ss"),
        ("me:a@b/c#d:e@10.0.0.1:8080", ("10.0.0.1", 8080), b"me:a@b/c#d:e"),
        ("http://token@proxy.test:1", ("proxy.test", 1), b"token:"),
    ],
)
def test_upstreams_as_people_write_them(text, where, login):
    assert parse_upstream(text) == Upstream(*where, base64.b64encode(login))


def test_the_password_is_in_no_error_warning_or_repr(write, capsys):
    said = []
    for url in ("socks5://me:hunter2@p.test", "https://me:hunter2@p.test", "me:hunter2@p.test:x", "me:hunter2"):
        with pytest.raises(SystemExit):
            from_flags("/usr", "--upstream-proxy", url)
        with pytest.raises(PolicyError, match=r"policy\.toml:2: upstream_proxy") as error:
            Policy.load(write(f'upstream_proxy = "{url}"'))
        said += [str(error.value), capsys.readouterr().err]
        assert find_upstreams(None, {"https_proxy": url}, said.append).tunnels is None
    assert len(said) == 12 and all("socks5:// is not supported" in text for text in said[:3])
    url = "me:hunter2@p.test"
    assert "hunter2" not in repr([said, Policy(upstream_proxy=url)]) and "b'" not in repr(parse_upstream(url))


def test_the_setting_outranks_the_variables_and_lower_case_outranks_upper():
    variables = {"https_proxy": "a.test", "HTTPS_PROXY": "b.test", "http_proxy": "", "HTTP_PROXY": "c.test"}
    found = find_upstreams(None, variables, pytest.fail)
    assert (found.tunnels.host, found.plain.host) == ("a.test", "c.test")
    assert find_upstreams("d.test", variables, pytest.fail).plain.host == "d.test"
    assert find_upstreams("none", variables, pytest.fail).tunnels is None


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("", "localhost a.localhost 127.0.0.2 ::1", "a.test 10.0.0.1"),
        ("*", "a.test 10.0.0.1", ""),
        ("A.test, .b.test *.c.test,", "a.test x.a.test b.test x.b.test x.c.test", "xa.test test"),
        ("a.test:443,b.test:80,[fd00::1]:443", "a.test fd00::1", "b.test"),
        ("10.0.0.0/8, fd00::/8,1.2.3.4,192.168.*", "10.1.1.1 fd00::2 1.2.3.4 192.168.0.1", "11.0.0.1 a.test"),
        ("<local>;a..b;:;http://a.test/", "a.test", "b.test"),
    ],
)
def test_no_proxy(no_proxy, direct, proxied):
    upstreams = find_upstreams("p.test", {"NO_PROXY": no_proxy}, pytest.fail)
    hosts = f"{direct} {proxied}".split()
    assert [host for host in hosts if upstreams.choose(host, 443, plain=False)] == proxied.split()


def test_a_file_with_the_password_may_lie_in_no_grant(write, tmp_path):
    policy = Policy.load(write('write = ["work"]\nupstream_proxy = "me:hunter2@p.test"'))
    with pytest.raises(PolicyError, match="lies in a grant"):
        dataclasses.replace(policy, read=[tmp_path])  # as a flag or a client's root does
    for grant in ('read = ["."]', 'principals.a.write = ["."]'):
        with pytest.raises(PolicyError, match="lies in a grant"):
            Policy.load(write(f'{grant}\nupstream_proxy = "me:hunter2@p.test"'))
        assert Policy.load(write(f'{grant}\nupstream_proxy = "p.test"')).upstream_proxy == "p.test"


def test_flags_add_to_the_file(write, capsys):
    file = write('write = ["work"]\nupstream_proxy = "p.test"\ncommands.publish = [3000]')
    policy = from_flags("--policy", file, "--publish", 81, "--allow-public-hosts", "--upstream-proxy", "none")
    assert (policy.commands.publish, policy.public_hosts, policy.upstream_proxy) == ((3000, 81), True, "none")
    for port in ("0", "65536", "8080:80", "web"):
        with pytest.raises(SystemExit):
            from_flags("--policy", file, "--publish", port)
        assert "is not a port" in capsys.readouterr().err


def test_an_authors_own_flags_of_these_names_stay_theirs(tmp_path):
    line = CommandLine("test", "", commands=True)
    for flag in ("--publish", "--upstream-proxy", "--allow-public-hosts"):
        line.add_argument(flag)
    args = line.parse_args([str(tmp_path), "--publish", "a", "--upstream-proxy", "b", "--allow-public-hosts", "c"])
    assert (args.publish, args.upstream_proxy, args.allow_public_hosts) == ("a", "b", "c")
    assert line.policy(args) == Policy(write=[tmp_path])


def test_a_socket_is_a_read_grant_however_it_is_given(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as service:
        service.bind("db.sock")
    policies = [from_flags("work", flag, "db.sock") for flag in ("--read-only", "--write")]
    policies += [Policy.load(write(f'write = ["work"{rest}]')) for rest in (', "db.sock"', ']\nread = ["db.sock"')]
    for policy in policies:
        assert (policy.read, policy.write) == ((f"{tmp_path}/db.sock",), (f"{tmp_path}/work",))
    with Root(policies[0]) as root, pytest.raises(PermissionError):
        root.read_bytes(f"{tmp_path}/db.sock")
