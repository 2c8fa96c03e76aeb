"""Programs work however they were installed, and their installations' secrets stay closed.

Maven and the JDK are Debian's. The version managers are stand-ins with the real ones' layouts, whose shims find their
programs as the real ones do.
"""

import functools
import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest

from made_user import User

pytestmark = pytest.mark.slow
DEBIAN = Path("/usr/share/maven-repo")


def shim(variable, default, version_file, program):
    return (
        f'top="${{{variable}:-$HOME/{default}}}"; version=$(grep -o "[0-9]*" "{version_file}"); exec "$top/{program}"'
    )


# For each program: its directory on PATH, its installation, and how the first leads to the second.
LAYOUTS = {
    "pyenv": (
        ".pyenv/shims",
        ".pyenv/versions/3",
        shim("PYENV_ROOT", ".pyenv", "$top/version", "versions/$version/bin/pyenv"),
    ),
    "asdf": (
        ".asdf/shims",
        ".asdf/installs/t/3",
        shim("ASDF_DATA_DIR", ".asdf", "$HOME/.tool-versions", "installs/t/$version/bin/asdf"),
    ),
    "mise": (
        ".local/share/mise/shims",
        ".local/share/mise/installs/t/3",
        shim("MISE_DATA_DIR", ".local/share/mise", "$HOME/.config/mise/config.toml", "installs/t/$version/bin/mise"),
    ),
    "volta": (
        ".volta/bin",
        ".volta/tools/image/node/3",
        shim("VOLTA_HOME", ".volta", "$top/tools/user/platform.json", "tools/image/node/$version/bin/volta"),
    ),
    "rustup": (
        ".cargo/bin",
        ".rustup/toolchains/3",
        shim("RUSTUP_HOME", ".rustup", "$top/settings.toml", "toolchains/$version/bin/rustup"),
    ),
    "node": (".nvm/versions/node/v3/bin", ".nvm/versions/node/v3", None),
    "go": ("fnm_multishells/1/bin", ".local/share/fnm/node-versions/v3/installation", "prefix"),
    "gradle": (".sdkman/candidates/gradle/current/bin", ".sdkman/candidates/gradle/3", "prefix"),
    "conda": ("miniconda3/condabin", "miniconda3", 'exec "$(dirname "$0")/../bin/conda"'),
    "piped": (".local/bin", ".local/share/pipx/venvs/piped", "link"),
    "brewed": (".linuxbrew/bin", ".linuxbrew/Cellar/brewed/3", "link"),
    "nixed": (".nix-profile/bin", ".local/state/nix/profiles/profile-1-link", "prefix"),
}
VERSIONS = {
    ".pyenv/version": "3",
    ".tool-versions": "t 3",
    ".config/mise/config.toml": '[tools]\nt = "3"',
    ".volta/tools/user/platform.json": "3",
    ".rustup/settings.toml": "3",
    ".local/share/pipx/venvs/piped/pyvenv.cfg": "",
    ".linuxbrew/Homebrew/bin/brew": "",
    ".local/bin/uv": "",
}
SECRETS = [
    ".cargo/credentials.toml",
    ".sdkman/candidates/gradle/3/conf/settings.xml",
    "miniconda3/.condarc",
    ".local/share/token",
]


def test_every_kind_of_installation_runs(tmp_path, column):
    user = User(tmp_path)
    for name, text in (VERSIONS | dict.fromkeys(SECRETS, "secret")).items():
        user.write(name, text)
    for name, (entry, prefix, way) in LAYOUTS.items():
        user.write(f"{prefix}/lib/data", f"{name}\n")
        # A Nix program names its libraries in the store, and needs nothing else of its profile.
        body = "echo nixed" if name == "nixed" else 'cat "$(dirname "$(realpath "$0")")/../lib/data"'
        program = user.write(f"{prefix}/bin/{name}", f"#!/bin/sh\n{body}\n", 0o755)
        if way in ("prefix", "link"):
            link = (user.home / entry).parent if way == "prefix" else user.home / entry / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(user.home / prefix if way == "prefix" else program)
        elif way:
            user.write(f"{entry}/{name}", f"#!/bin/sh\n{way}\n", 0o755)
        user.on_path(user.home / entry)
    (user.home / ".linuxbrew/bin/brew").symlink_to("../Homebrew/bin/brew")
    python = user.write(".local/share/uv/python/cpython-3/bin/python3", "#!/bin/sh\necho managed\n", 0o755)
    (user.project / "python").symlink_to(python)
    line = "; ".join([*LAYOUTS, "./python"])
    assert user.outside(line).split() == [*LAYOUTS, "managed"]
    with user.shell(*column) as shell:
        assert shell.out(line).split() == [*LAYOUTS, "managed"]
        for name in SECRETS:
            assert shell.run(f"cat {user.home / name}")["stdout"] == ""
        assert "read-only" in shell.advice(f"mkdir {user.home}/.pyenv/versions/4")


@pytest.fixture
def mirror():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=DEBIAN)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def plugin(name):
    version = min(os.listdir(DEBIAN / "org/apache/maven/plugins" / name))
    return f"<plugin><artifactId>{name}</artifactId><version>{version}</version></plugin>"


def test_maven_builds_through_the_users_mirror_and_keeps_its_cache(user, column, mirror):
    needed = ("org/apache/maven/plugins/maven-compiler-plugin", "org/junit/junit-bom")
    if not (shutil.which("mvn") and all((DEBIAN / name).exists() for name in needed)):
        pytest.skip("needs Debian's maven, junit5, libmaven-compiler-plugin-java and libmaven-resources-plugin-java")
    settings = f"<mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>http://{mirror}/</url></mirror></mirrors>"
    user.write(".m2/settings.xml", f"<settings>{settings}</settings>")
    user.write(
        "code/app/pom.xml",
        "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId><version>1</version>"
        "<properties><maven.compiler.source>8</maven.compiler.source><maven.compiler.target>8</maven.compiler.target>"
        f"</properties><build><plugins>{plugin('maven-compiler-plugin')}{plugin('maven-resources-plugin')}</plugins>"
        "</build></project>",
    )
    body = 'java.io.File.createTempFile("abc", ""); System.out.print(System.getProperty("user.home"));'
    user.write(
        "code/app/src/main/java/A.java",
        f"class A {{ public static void main(String[] a) throws Exception {{ {body} }} }}",
    )
    with user.serve(*column, "--allow-host", mirror) as server:
        result = server.run("mvn -B -q compile")
        assert (result["exit_code"], result["denials"]) == (0, []), result
        assert server.out("java -cp target/classes A") == server.out("echo $HOME")
    with user.serve(*column) as server:
        assert "[INFO] BUILD SUCCESS" in server.out("mvn -B -o compile")
    assert not (user.home / ".m2/repository").exists()
