"""Commands: what starting one costs, and what the write broker adds to their work."""

import functools
import json
import os
import subprocess
import sys
import time

import peers
from suites.rows import Row, make_tree
from wire import Wire, script

COLUMNS = {"": [], ", no namespaces": ["--without", "namespaces"]}
SANDLOCK = """
import sys, sandlock
system = ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev"]
for line in sys.stdin:
    sandbox = sandlock.Sandbox(fs_readable=system, fs_writable=[sys.argv[1]], cwd=sys.argv[1])
    print(sandbox.run(["bash", "-c", "true"]).exit_code)
"""
NONO = """
import sys, nono_py
rights = nono_py.CapabilitySet()
for path in ("/usr", "/etc"):
    rights.allow_path(path, nono_py.AccessMode.READ)
rights.allow_path(sys.argv[1], nono_py.AccessMode.READ_WRITE)
rights.block_network()
for line in sys.stdin:
    print(nono_py.sandboxed_exec(rights, ["bash", "-c", "true"], cwd=sys.argv[1]).exit_code)
"""
# Each is a process that has imported the library already, and runs one command for each line that it reads.
LIBRARIES = {"sandlock": ("0.9.0", SANDLOCK), "nono-py": ("0.16.0", NONO)}


def ask_for_a_command(peer):
    peer.stdin.write(b"\n")
    return int(peer.stdout.readline())


def shell(scratch, tree, count):
    (work := scratch / "work").mkdir()
    bwrap, true = peers.debian("bubblewrap", "bwrap"), 'run_command("true")'

    def program(*argv, cwd=work, env=None):
        return lambda: subprocess.call(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL)

    def bubblewrap(directory):
        mounts = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--bind", directory, directory]
        return program(bwrap, "--unshare-all", *mounts, "bash", "-c", "true", cwd=directory)

    def versus(suffix, against, target, theirs, *, arguments=(work,), turns=400, pause=0.0):
        def ours():
            return server.call("run_command", command="true")["structuredContent"]["exit_code"]

        def rest(exit_code):
            time.sleep(pause)
            return exit_code

        with Wire(script("safemcp-shell"), *arguments) as server:
            yield Row(true + suffix, against, target, turns, ours, theirs, answer=rest)

    for suffix, flags in COLUMNS.items():
        yield from versus(suffix, "bubblewrap", 0.8, bubblewrap(work), arguments=[work, *flags])
    yield from versus(", 30 ms apart", "bubblewrap", None, bubblewrap(work), turns=100, pause=0.03)
    yield from versus(f", among {count:,} files", "bubblewrap", 1.5, bubblewrap(tree), arguments=[tree])

    for package, (version, loop) in LIBRARIES.items():
        argv = [*peers.pypi(package, version, "python"), "-u", "-c", loop, work]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as peer:
            yield from versus("", package, 1.0, functools.partial(ask_for_a_command, peer))

    settings = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": [str(work)], "denyWrite": []},
    }
    (scratch / "srt.json").write_text(json.dumps(settings))
    needed = [bwrap, peers.debian("ripgrep", "rg"), peers.debian("socat", "socat")]
    env = os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), *map(os.path.dirname, needed)])}
    srt = [*peers.sandbox_runtime(), "--settings", scratch / "srt.json", "-c", "true"]
    yield from versus("", "sandbox-runtime's CLI", None, program(*srt, env=env), turns=20)


def confined_and_not(directory, works, columns):
    """`works` has each command, and its target, by name."""

    def ours(server, command):
        result = server.call("run_command", command=command)["structuredContent"]
        assert result["exit_code"] == 0, result

    def theirs(command):
        subprocess.run(["bash", "-c", command], cwd=directory, check=True, capture_output=True)

    for suffix, flags in columns.items():
        with Wire(script("safemcp-shell"), directory, *flags) as server:
            for work, (command, target) in works.items():
                sides = functools.partial(ours, server, command), functools.partial(theirs, command)
                yield Row(work + suffix, "no sandbox", target, 5, *sides)


def broker(scratch, tree, count):
    make_tree(scratch / "package", count // 4)
    subprocess.run("tar cf package.tar package && rm -r package", shell=True, cwd=scratch, check=True)
    for number in range(count // 500):
        includes = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "string", "unistd", "pthread"))
        (scratch / f"part{number}.c").write_text(f'{includes}int part{number}(void) {{ return puts("{number}"); }}\n')
    (scratch / "Makefile").write_text("all.so: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -shared -o $@ $^\n")
    as_a_user = "--no-same-owner --no-same-permissions"  # the defaults for all but root
    works = {
        "make and delete a venv": ("/usr/bin/python3 -m venv made && rm -r made", 1.15),
        f"make -j2, {count // 500} C files": ("make -sj2 CFLAGS='-O2 -fPIC' && rm *.o all.so", 1.15),
        f"untar and delete {count // 4:,} files": (f"tar xf package.tar {as_a_user} && rm -r package", 2.5),
    }
    yield from confined_and_not(scratch, works, COLUMNS)


def projects(scratch, tree, count):
    """The packages are fetched beforehand, so that no network is timed. Each install replaces the one before."""

    def prepare(command):
        subprocess.run(command, shell=True, cwd=scratch, check=True, capture_output=True)

    pip = f"{sys.executable} -m pip --no-cache-dir"
    npm = "npm --cache npm-cache --no-audit --ignore-scripts --omit-lockfile-registry-resolved=false"
    prepare(f"{pip} download --dest wheels requests==2.32.3 rich==13.9.4")
    prepare(f"{pip} download --no-deps --no-binary toolz toolz==1.0.0 && tar xf toolz-1.0.0.tar.gz")
    (scratch / "package.json").write_text(json.dumps({"dependencies": {"express": "4.21.2"}}))
    prepare(f"{npm} install")
    works = {
        "pip install requests rich": (f"{pip} install --upgrade --no-index --target site wheels/*", None),
        "npm ci of express": (f"{npm} ci --offline", None),
        "the tests of toolz": (f"cd toolz-1.0.0 && {sys.executable} -m pytest -q -p no:safemcp toolz", None),
    }
    readable = ["--read-only", sys.prefix]
    yield from confined_and_not(scratch, works, {"": readable, ", with --undo": [*readable, "--undo"]})
