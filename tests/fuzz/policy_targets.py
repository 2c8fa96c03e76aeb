"""Fuzz targets for globs, host patterns and the policy file. See run.py."""

import fnmatch
import ipaddress
import json
import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path

from safemcp import Glob, Policy, PolicyError
from safemcp.core.policy.grants import Grant
from safemcp.core.policy.hosts import Hosts, authority, canonical_host, is_address, split_authority
from safemcp.core.policy.rules import Rules


def _by_fnmatch(pattern: list[str], names: list[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_by_fnmatch(pattern[1:], names[skip:]) for skip in range(len(names)))
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _by_fnmatch(pattern[1:], names[1:])


def globs(scratch: Path):
    def is_simple(pattern: str) -> bool:
        """In the syntax that fnmatch shares."""
        rest = re.sub(r"\[!?(?:\w-\w|\w)+\]", "", pattern)
        return not re.search(r"[\\{(\[]|^!|^\./|//", rest)

    def check(*fields: bytes) -> None:
        pattern, path, other = map(os.fsdecode, fields)
        if "\0" in path or {"", ".", ".."} & set(path.split("/")):
            return  # no listing gives such a path
        try:
            matched = Glob(pattern).match(path)
        except ValueError as error:
            assert str(error).startswith("The glob")
            return
        assert Glob("!" + pattern).match(path) != matched
        assert Glob(re.sub(r"([^\w/])", r"\\\1", path)).match(path), "an escaped path must match itself"
        if is_simple(pattern):
            assert matched == _by_fnmatch(pattern.split("/"), path.split("/"))
        if not re.search(r"[/|,(){}]|\*\*", pattern + other + path) and is_simple(pattern) and is_simple(other):
            either = matched or fnmatch.fnmatchcase(path, other)
            assert Glob(f"{{{pattern},{other}}}").match(path) == either
            assert Glob(f"@({pattern}|{other})").match(path) == either
            assert Glob(f"./!({pattern}|{other})").match(path) != either
            assert not either or Glob(f"+({pattern}|{other})").match(path * 2)
        if matched and not pattern.startswith(("!", "./", "/")):
            with suppress(PolicyError):
                rules = Rules(Policy(deny=["./" + pattern]), [Grant(str(scratch), str(scratch), True)])
                for covered in (path, path + "/below"):
                    refusal = rules.refusal(f"{scratch}/{covered}", "read")
                    assert refusal and refusal.code == "denied", "a deny rule must cover what its glob matches"

    seeds = [
        ("**/*.py", "a/b.py"),
        ("a/**/[a-c]?", "a/x/bé"),
        ("*.{a,b}", "x.b"),
        ("a*", "ab", "[!x]b"),
        ("a?b", "a/b"),
    ]
    seeds += [("+(a|b)!(c)", "abd"), (r"\*[[:digit:]]", "*1"), ("A.*", "A.b"), ("d/**", "d/e"), ("a[!b]c", "a/c")]
    return check, seeds, ["**", "/", "@(", "!(", "{a,b}", "{1..3}", "[a-z]", "[!", "\\", ".", "é", "\u0301", "\uff0a"]


def hosts(scratch: Path):
    def check_host(text: str) -> str | None:
        try:
            host = canonical_host(text)
        except ValueError:
            return None
        assert re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*|[0-9a-f:]+", host) and len(host) <= 253
        assert canonical_host(host) == host
        assert canonical_host(split_authority(authority(host, 81))[0]) == host
        if is_address(host):
            assert str(ipaddress.ip_address(host)) == host
            assert ":" in host or canonical_host(f"::ffff:{host}") == host
        else:
            assert not re.fullmatch(r"[0-9]+|0x[0-9a-f]*", host.split(".")[-1]), "a resolver would read an address"
            assert canonical_host(host.upper() + ".") == host
        return host

    def grants(pattern: str, host: str, port: int) -> bool:
        name, own_port = re.fullmatch(r"\[?(.*?)\]?(?::(\d+))?", pattern).groups()
        if port not in ([int(own_port)] if own_port else [80, 443]):
            return False
        if name.startswith("*."):
            labels = name.split(".")[1:]
            return host.split(".")[1:][-len(labels) :] == labels
        return name == host or {name, host} in ({"localhost", "127.0.0.1"}, {"localhost", "::1"})

    def check(*fields: bytes) -> None:
        first, text, second = map(os.fsdecode, fields)
        host = check_host(text)
        try:
            one, two = (Hosts([pattern.lstrip("!")]) for pattern in (first, second or first))
        except PolicyError:
            return
        (pattern,) = one.patterns
        assert Hosts(one.patterns).patterns == one.patterns
        shared, emptied = Hosts(one.shared_with(two)), Hosts([pattern, "!" + pattern])
        for port in (80, 81, 443):
            allowed = one.match(text, port) is not None
            assert allowed == (host is not None and grants(pattern, host, port))
            assert emptied.match(text, port) is None
            assert not shared.match(text, port) or (allowed and two.match(text, port)), "sharing must only narrow"

    seeds = [("*.a.test", "X.a.test.", "x.a.test:80"), ("bücher.test:81", "xn--bcher-kva.test"), ("[::1]", "0::1")]
    seeds += [("127.0.0.1:81", "0x7f.1", "localhost:81"), ("localhost", "[::ffff:127.0.0.1]"), ("http://u@a.test/",)]
    return check, seeds, ["*.", ".", ":81", "::", "xn--", "0x", "localhost", "\u3002", "\uff11", "\xdf", "\xad", "%"]


_POLICIES = [
    'read = ["r"]\nwrite = ["w"]\ndeny = [".env*"]\nunprotect = ["{a,b}/**"]\nwithout = ["openat2"]',
    'hosts = ["*.a.test:81"]\ntools = ["read_*"]\nmax_rate = 5\n[http]\nnames = ["a.test"]\norigins = ["o"]',
    '[commands]\nenv = ["A=1"]\ntimeout = 1.5\nmax_memory = "1.5G"\nmax_file_size = 9\nruntime = "gvisor"',
    f'deny = ["x"]\n[principals.a]\ntokens = ["sha256:{"ab" * 32}"]\nwrite = ["w"]\ndeny = ["y"]\nhosts = ["b.test"]',
    '[principals.a]\n[[rules]]\ndeny = ["read"]\nprincipals = ["a"]\npaths = ["[a-c]?"]\ntools = ["t"]',
    'rules = [{deny = ["connect"], hosts = ["a.test"], name = "n"}]\nprincipals.a.subjects = ["s"]',
]


def policy(scratch: Path):
    import safemcp.config.policy_file  # noqa: F401  (now, so that it is instrumented)
    from safemcp.config.schema import TABLES, File

    file = scratch / "policy.toml"
    for name in "rw":
        (scratch / name).mkdir()

    def leaves_scratch(value: object, granting: bool = False) -> bool:
        if isinstance(value, dict):
            return any(leaves_scratch(item, key in ("read", "write")) for key, item in value.items())
        if isinstance(value, list):
            return any(leaves_scratch(item, granting) for item in value)
        return granting and bool(re.search(r"^[/~]|\.\.", str(value)))

    def check(raw: bytes) -> None:
        data = None
        with suppress(ValueError, RecursionError):
            data = tomllib.loads(re.sub("\r\n?", "\n", raw.decode(json.detect_encoding(raw))))
        if leaves_scratch(data):
            return  # loading looks at each granted directory
        file.write_bytes(raw)
        try:
            loaded = Policy.load(file)
        except PolicyError as error:
            line = re.match(rf"{re.escape(str(file))}:(\d+): [^\n]*\Z", error.reason)
            assert line and 1 <= int(line[1]) <= raw.count(b"\n") + raw.count(b"\r") + 1, "it must name file and line"
            assert error.remedy.encode()
            return
        # Nothing is dropped, and nothing is granted that was not written.
        assert data["version"] == 1 and set(data) <= set(File.model_fields)
        for key in ("deny", "unprotect", "without"):
            assert set(getattr(loaded, key)) == set(data.get(key, ()))
        for key in ("read", "write"):
            assert set(getattr(loaded, key)) == {os.path.normpath(scratch / path) for path in data.get(key, ())}
        assert loaded.hosts == Hosts(data.get("hosts", ())).patterns
        assert loaded.tools == (tuple(dict.fromkeys(data["tools"])) if "tools" in data else None)
        written = [(rule["deny"], rule.get("paths", []), rule.get("hosts", [])) for rule in data.get("rules", ())]
        assert [([*rule.effects], [*rule.paths], [*rule.hosts]) for rule in loaded.rules] == written
        assert [principal.name for principal in loaded.principals] == list(data.get("principals", ()))
        for name, table in data.get("principals", {}).items():
            assert set(loaded.for_principal(name).deny) == {*data.get("deny", ()), *table.get("deny", ())}

    seeds = [(f"version = 1\n{text}\n",) for text in _POLICIES] + [("version = 1\r\n".encode("utf-16"),)]
    keys = {key for table in (File, *TABLES.values()) for key in table.model_fields}
    return check, seeds, [*sorted(keys), " = ", '["a"]', "[[", "{}", "nan", "inf", "true", "0", "\\u0000", "\\n", "~"]
