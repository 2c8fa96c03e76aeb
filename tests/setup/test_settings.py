"""What is carried and what is left, and how it gets into a HOME that commands have changed."""

import json
import os
import shutil
import struct
import tomllib

import pytest

from safemcp import Policy
from safemcp.core.scope import Scope
from safemcp.home.collect import collect
from safemcp.home.install import RECORD, install

SECRET = "s3cr3tT0k3nValue9876"
CERTIFICATE = "# A label\n-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
FILES = {
    ".gitconfig": f"""[user]\nname = Zoë\nemail = zoe@example.org\n[init]\ndefaultBranch = trunk
[core]\nexcludesFile = ~/ignored\npager = {SECRET}\n[http]\nextraHeader = Bearer {SECRET}
[url "https://git.example.org/"]\ninsteadOf = corp:\n[url "https://{SECRET}@git.example.org/"]\ninsteadOf = own:
[includeIf "gitdir:~/code/"]\npath = work.inc\n[includeIf "gitdir:~/other/"]\npath = other.inc\n""",
    "ignored": "*.swp\n",
    "work.inc": f"[user]\nemail = work@example.org\n[github]\ntoken = {SECRET}\n",
    "other.inc": f"[user]\nemail = {SECRET}@example.org\n",
    ".npmrc": f"""registry=https://npm.example.org/\n//npm.example.org/:_authToken={SECRET}\n{SECRET}
@a:registry=https://u:{SECRET}@a.example.org:8443/\n@b:registry=https://b.example.org/{SECRET}/
save-exact = true ; why\n""",
    ".yarnrc": f'registry "https://yarn.example.org/"\n_authToken "{SECRET}"\n',
    ".yarnrc.yml": f"npmScopes:\n  a:\n    npmRegistryServer: https://yarn.example.org\n    npmAuthToken: {SECRET}\n",
    ".config/pip/pip.conf": f"""[global]\nindex-url = https://u:{SECRET}@pip.example.org/simple\nproxy = http://u:{SECRET}@p
extra-index-url =\n  https://one.example.org/simple\n  https://two.example.org/simple\n""",
    ".config/uv/uv.toml": f"""publish-token = "{SECRET}"\n[[index]]\nname = "a"\nurl = "https://{SECRET}@uv.example.org/"
[[index]]\nname = "b"\nurl = "https://b.example.org/?key={SECRET}"\n""",
    ".cargo/config.toml": f"""[source.crates-io]\nreplace-with = "corp"
[registries.corp]\nindex = "sparse+https://cargo.example.org/"\ntoken = "{SECRET}"\n""",
    ".m2/settings.xml": f"""<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><!-- {SECRET} -->
<servers><server><id>m</id><password>{SECRET}</password></server></servers>
<mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://maven.example.org/</url></mirror></mirrors></settings>""",
    ".gradle/gradle.properties": f"org.gradle.jvmargs=-Xmx2g -Dkey={SECRET}\nrepoPassword={SECRET}\n",
    ".config/mise/config.toml": f'[tools]\nnode = {{ version = "22", token = "{SECRET}" }}\n',
    ".config/go/env": f"GOPROXY=https://u:{SECRET}@go.example.org,direct\nGOPRIVATE=*.example.org\n",
}
VARIABLES = {"UV_INDEX": f"c=https://u:{SECRET}@c.example.org/", "UV_PUBLISH_TOKEN": SECRET, "npm_config_fund": "false"}


@pytest.fixture
def carry(user, monkeypatch):
    monkeypatch.setenv("HOME", str(user.home))
    return lambda grant=user.project: collect(Scope.of(Policy(write=[grant])).rules, user.env)


def furnish(user):
    for name, text in FILES.items():
        user.write(name, text)
    user.env |= VARIABLES


def reasons(carried):
    return " ".join(entry.reason for entry in carried.entries)


def test_settings_come_and_secrets_do_not(user, carry):
    furnish(user)
    carried = carry()
    assert SECRET not in repr([carried.files, carried.variables, carried.entries, carried.hosts])
    assert not [path for path in carried.readable if path.startswith(str(user.home))]
    texts = {name: file.text for name, file in carried.files.items()}
    assert "@a:registry=https://a.example.org:8443/\n" in texts[".npmrc"] and "@b" not in texts[".npmrc"]
    assert tomllib.loads(texts[".config/uv/uv.toml"])["index"] == [{"name": "a", "url": "https://uv.example.org/"}]
    assert texts[".gradle/gradle.properties"] == "org.gradle.jvmargs=-Xmx2g\n"
    assert "GOPROXY=https://go.example.org,direct\n" in texts[".config/go/env"]
    assert carried.variables == {"UV_INDEX": "c=https://c.example.org/", "npm_config_fund": "false"}
    names = "git npm yarn pip one two uv cargo maven go c"
    assert set(carried.hosts) >= {"a.example.org:8443", *(f"{name}.example.org" for name in names.split())}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_give_the_same(user, carry, encoding):
    furnish(user)
    clean = carry().files
    for name, text in FILES.items():
        user.write(name, text.replace("\n", "\r\n").encode(encoding))
    assert carry().files == clean


@pytest.mark.parametrize("junk", [f"[{SECRET}\n<= \0\xff", "[" * 5000, "a: &a [*a]", "x" * (2 << 20)], ids=range(4))
def test_a_malformed_file_is_left_with_a_reason(user, carry, junk):
    for name in FILES:
        user.write(name, junk.encode("latin-1"))
    carried = carry()
    whole = {entry.place for entry in carried.entries if not entry.name and entry.reason}
    assert whole >= {str(user.home / name) for name in (".gitconfig", ".m2/settings.xml", ".cargo/config.toml")}
    assert SECRET not in repr([carried.files, carried.entries])


def test_mavens_mirrors_are_the_users_and_then_the_systems(user, carry):
    def settings(**urls):
        mirrors = "".join(f"<mirror><id>{id}</id><url>{url}</url></mirror>" for id, url in urls.items())
        return f"<settings><mirrors>{mirrors}</mirrors></settings>"

    user.env["MAVEN_HOME"] = str(user.home / "maven")
    user.write("maven/conf/settings.xml", settings(both="https://old.example.org/", corp="https://corp.example.org/"))
    user.write(".m2/settings.xml", settings(both="file:///usr/share/maven-repo"))
    text = carry().files[".m2/settings.xml"].text
    assert text.index("file:///usr/share/maven-repo") < text.index("corp.example.org")
    assert "old.example.org" not in text


def test_a_store_becomes_readable_only_if_it_holds_just_certificates(user, carry):
    good = user.write("good.pem", CERTIFICATE)
    mixed = user.write("mixed.pem", CERTIFICATE + CERTIFICATE.replace("CERTIFICATE", "PRIVATE KEY"))
    user.write(".npmrc", "cafile=~/good.pem")
    user.env |= {"SSL_CERT_FILE": str(mixed), "SSL_CERT_DIR": str(user.home)}
    carried = carry()
    assert [path for path in carried.readable if path.startswith(str(user.home))] == [str(good)]
    assert not carried.variables and "more than certificates" in reasons(carried)


@pytest.mark.parametrize(("tag", "comes"), [(2, True), (1, False)], ids=["certificate", "key"])
def test_so_does_a_java_store_and_never_its_password(user, carry, tag, comes):
    entry = struct.pack(">IH1sQH5sI3s", tag, 1, b"a", 0, 5, b"X.509", 3, b"der")
    store = user.write("store.jks", struct.pack(">III", 0xFEEDFEED, 2, 1) + entry + bytes(20))
    option = f"-Djavax.net.ssl.trustStore={store}"
    user.env["MAVEN_OPTS"] = f"{option} -Djavax.net.ssl.trustStorePassword={SECRET}"
    carried = carry()
    assert carried.variables == ({"MAVEN_OPTS": option} if comes else {})
    assert (str(store) in carried.readable) is comes


def test_what_a_command_could_have_written_names_no_file(user, carry):
    private = user.top / "private"
    private.write_text(f"registry=https://private.example.org/\n{CERTIFICATE}")
    user.write(".gitconfig", "[include]\npath = ~/code/app/shared\n")
    user.write("code/app/shared", f"[core]\nexcludesFile = {private}\n[user]\nname = Zoe\n")
    user.write(".config/pip/pip.conf", f"[global]\ncert = {private}\n")
    (user.home / ".npmrc").symlink_to(private)
    carried = carry(user.home)
    assert "private" not in repr([carried.files, carried.readable]).replace(str(user.top), "")
    assert "Zoe" in carried.files[".config/git/config"].text


def test_a_file_that_cargo_finds_above_the_project_is_readable_only_if_harmless(user, carry):
    for more, readable in (("# Be patient.", True), (f"# {SECRET}", False), (f'token = "{SECRET}"', False)):
        path = user.write(".cargo/config.toml", f"[net]\nretry = 5\n{more}\n")
        assert (str(path) in carry().readable) is readable


def test_a_refresh_keeps_what_commands_set(user, carry):
    (home := user.top / "kept").mkdir()
    user.write(".npmrc", "registry=https://old.example.org/\nsave-exact=true\nprogress=true\n")
    user.write(".yarnrc", "save-exact true\n")
    assert install(str(home), carry().files) == []
    (home / ".npmrc").write_text((home / ".npmrc").read_text().replace("exact=true", "exact=false") + "own=1\n")
    user.write(".npmrc", "registry=https://new.example.org/\nsave-exact=true\n")
    (user.home / ".yarnrc").unlink()
    assert install(str(home), carry().files) == []
    lines = set((home / ".npmrc").read_text().split())
    assert lines >= {"registry=https://new.example.org/", "save-exact=false", "own=1"} and "progress=true" not in lines
    assert not (home / ".yarnrc").exists()


def test_what_commands_left_in_home_leads_nowhere(user, carry):
    furnish(user)
    (home := user.top / "kept").mkdir()
    (outside := user.top / "outside").mkdir()
    (victim := outside / "file").write_text("precious")
    (home / ".config").symlink_to(outside)
    (home / ".npmrc").symlink_to(victim)
    os.link(victim, home / ".yarnrc")
    os.mkfifo(home / ".yarnrc.yml")
    forged = dict.fromkeys(["../outside/file", str(victim), ".config/file", "a\0b"], "precious")
    (home / RECORD).write_text(json.dumps({"version": 1, "files": forged}))
    warnings = install(str(home), carry().files)
    assert [path.name for path in outside.iterdir()] == ["file"] and victim.read_text() == "precious"
    assert any("~/.npmrc" in line for line in warnings) and (home / ".m2/settings.xml").exists()


@pytest.mark.slow
def test_real_tools_see_inside_what_they_see_outside(user, column):
    furnish(user)
    user.on_path(os.path.dirname(shutil.which("npm")))
    user.env["GIT_SSL_CAINFO"] = str(user.write("ca.pem", CERTIFICATE))
    user.env["npm_config_update_notifier"] = "false"
    user.outside("git init -q; touch a.swp")
    questions = "git config user.email; git config init.defaultBranch; git status -s; git ls-remote --get-url corp:a"
    questions += "; npm config get registry; cat $GIT_SSL_CAINFO"
    with user.serve(*column) as server:
        assert server.out(questions) == user.outside(questions)
        assert server.out(questions).startswith("work@example.org\ntrunk\nhttps://git.example.org/a\nhttps://npm.")
        assert SECRET not in server.out("env; find ~ -type f -exec cat {} +")
        assert "There is no network" in str(server.request("tools/list", {}))
        server.out("git config --global user.name Agent; npm config set init-version=2.0.0")
    user.write("work.inc", "[user]\nemail = new@example.org\n")
    user.write(".npmrc", "registry=https://new.example.org/\n")
    with user.serve(*column) as server:
        answers = server.out("git config user.name; git config user.email; npm get registry; npm get init-version")
        assert answers.split() == ["Agent", "new@example.org", "https://new.example.org/", "2.0.0"]


@pytest.mark.slow
def test_doctor_names_settings_and_hosts_but_no_secret(user):
    furnish(user)
    text = user.safemcp("doctor", user.project).stdout
    assert "--allow-host a.example.org:8443" in text and "_authToken" in text and "user.email" in text
    data = user.safemcp("doctor", "--json").stdout
    assert SECRET not in text + data
    verdicts = {entry["name"]: entry["carried"] for entry in json.loads(data)["setup"]["settings"]}
    assert verdicts["save-exact"] and not verdicts["UV_PUBLISH_TOKEN"]
