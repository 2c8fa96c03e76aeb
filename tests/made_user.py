"""A user's home and project that a test makes, and servers that start as if for that user."""

import subprocess

from wire import Wire, script


class Session(Wire):
    def run(self, command):
        result = self.call("run_command", command=command)
        assert not result.get("isError"), result
        return result["structuredContent"]

    def out(self, command):
        result = self.run(command)
        assert result["exit_code"] == 0, result
        return result["stdout"].strip()

    def advice(self, command):
        result = self.run(command)
        assert result["exit_code"], result
        return " ".join(denial["message"] for denial in result["denials"])


class User:
    def __init__(self, top):
        self.top, self.home, self.project = top, top / "user", top / "user/code/app"
        self.project.mkdir(parents=True)
        self.env = {"HOME": str(self.home), "PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}

    def write(self, name, text, mode=0o644):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        path.chmod(mode)
        return path

    def on_path(self, *directories):
        self.env["PATH"] = ":".join([*map(str, directories), self.env["PATH"]])

    def outside(self, command):
        done = subprocess.run(["bash", "-ec", command], cwd=self.project, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def shell(self, *flags, grant=None):
        return Session(script("safemcp-shell"), grant or self.project, *flags, env=self.env)

    def serve(self, *flags, grant=None):
        return Session(script("safemcp"), "serve", grant or self.project, *flags, env=self.env)

    def safemcp(self, *words):
        argv = [script("safemcp"), *map(str, words)]
        return subprocess.run(argv, env=self.env, cwd=self.project, input="", capture_output=True, text=True)
