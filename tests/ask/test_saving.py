import os

import pytest

from safemcp import Policy, PolicyError
from safemcp.config.saving import saving

TEXT = """# Für das Projekt
version = 1
hosts = [
  "a.example",  # the first
]

# limits
[commands]
timeout = 5  # short
"""


def save(path, effect, resource, principal="default", **held):
    held = {"read": [], "write": [], "hosts": [], "public_hosts": False} | held
    with saving(str(path), principal, effect, str(resource), held):
        pass


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "policy.toml"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_only_the_grant_is_added(path, ending, mark, encoding):
    def encoded(text):
        return (mark + text.replace("\n", ending)).encode(encoding)

    path.write_bytes(encoded(TEXT))
    path.chmod(0o640)
    save(path, "connect", "b.example")
    save(path, "connect", "b.example")
    assert path.read_bytes() == encoded(TEXT.replace("first\n", 'first\n  "b.example",\n'))
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("text", [TEXT, "version = 1", "version = 1\r\n# mixed\ncommands.timeout = 5\n"])
def test_a_new_key_is_the_whole_files(path, text):
    path.write_bytes(text.encode())
    odd = path.with_name('a "b"\\\n\x1b]')
    odd.mkdir()
    save(path, "write", odd)
    assert Policy.load(path).write == (str(odd),)
    assert set(text.split("\n")) <= set(path.read_bytes().decode().split("\n"))


def test_a_read_only_directory_becomes_writable(path):
    data = path.with_name("data")
    path.write_text('version = 1\nread = [\n  "data",  # why it is here\n]\n')
    save(path, "write", data, read=[str(data)])
    policy = Policy.load(path)
    assert (policy.read, policy.write) == ((), (str(data),))


@pytest.mark.parametrize("table", ["[principals.one]\n[principals.two]", "principals = { one = {}, two = {} }"])
def test_a_principal_keeps_what_it_inherited(path, table):
    data, more = path.with_name("data"), path.with_name("more")
    more.mkdir()
    path.write_text(f'version = 1\nwrite = ["data"]\nhosts = ["a.example"]\npublic_hosts = true\n{table}\n')
    held = {"write": [str(data)], "hosts": ["a.example"], "public_hosts": True}
    before = Policy.load(path).for_principal("two")
    save(path, "read", more, "one", **held)
    save(path, "connect", "b.example:22", "one", **held)
    one = Policy.load(path).for_principal("one")
    assert (one.write, one.read) == ((str(data),), (str(more),))
    assert one.hosts == ("a.example", "b.example:22") and one.public_hosts
    assert Policy.load(path).for_principal("two") == before


def test_a_linked_file_stays_a_link(path):
    real = path.with_name("data") / "real.toml"
    real.write_text(TEXT)
    path.symlink_to(real)
    save(path, "connect", "b.example")
    assert path.is_symlink() and "b.example" in real.read_text()


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("version = ", "data", "not valid TOML"),
        ("version = 1\n[principals.one]", "data", "no principal"),
        ("version = 1", "\udcff", "Cannot add it"),
        ("version = 1", "data", "--read-only"),
    ],
)
def test_a_failure_changes_nothing(path, text, name, cause):
    path.write_text(text)
    with pytest.raises(PolicyError, match=cause):
        save(path, "write", path.with_name(name), read=[str(path.with_name("data"))])
    assert path.read_text() == text and sorted(os.listdir(path.parent)) == ["data", "policy.toml"]


def test_an_edit_made_meanwhile_is_kept(path):
    path.write_text(TEXT)
    with pytest.raises(PolicyError, match="meanwhile"), saving(str(path), "default", "connect", "b.example", {}):
        path.write_text("version = 1")
    assert path.read_text() == "version = 1"
