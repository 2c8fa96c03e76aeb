"""`serve` and `run` with `--runtime microvm`."""

import os
import subprocess

import psutil
import pytest

import loopback
from microvm.monitors import monitors
from waiting import eventually, gone
from wire import Wire, script

pytestmark = [pytest.mark.microvm, pytest.mark.timeout(900)]

MICROVM = ("--runtime", "microvm", "--emulate", "--guest-memory", "512M")
TOKEN = "real-token-0123456789abcdef"


def test_serve_undoes_a_command_and_leaves_nothing_when_killed(tmp_path):
    (tmp_path / "kept").write_text("old")
    with Wire(script("safemcp"), "serve", tmp_path, *MICROVM) as server:
        assert "9p" in server.ok("run_command", command="echo new > kept; echo x > made; grep -m1 ' / ' /proc/mounts")
        assert (tmp_path / "kept").read_text() == "new\n"
        server.ok("undo_change")
        assert (os.listdir(tmp_path), (tmp_path / "kept").read_text()) == (["kept"], "old")
        everyone = psutil.Process(server.process.pid).children(recursive=True)
        assert monitors(server.process.pid)
        server.process.kill()
        eventually(lambda: all(gone(each.pid) for each in everyone))


def test_run_lends_a_secret_and_answers_names(tmp_path):
    (work := tmp_path / "work").mkdir()
    tls, authority = loopback.make_tls(tmp_path)
    with loopback.web(lambda request: (200, {}, b"welcome\n"), tls) as api:
        script_ = f"""
        echo $TOKEN; curl -sS --noproxy '' -H "Authorization: Bearer $TOKEN" https://localhost:{api.port}/
        getent hosts allowed.test; getent hosts other.test; cat; exit 7
        """
        flags = ["--secret", f"TOKEN=localhost:{api.port}", "--allow-host", "allowed.test", *MICROVM]
        env = os.environ | {"TOKEN": TOKEN, "SSL_CERT_FILE": str(authority)}
        argv = [script("safemcp"), "run", work, *flags, "--", "sh", "-c", script_]
        done = subprocess.run(argv, input="piped", capture_output=True, text=True, env=env)
    assert done.returncode == 7, done.stderr
    stand_in, answer, address, name, piped = done.stdout.split()
    assert (answer, address[:7], name, piped) == ("welcome", "198.19.", "allowed.test", "piped")
    assert stand_in != TOKEN
    assert [request.headers["Authorization"] for request in api.seen] == [f"Bearer {TOKEN}"]
    assert "other.test" in done.stderr
