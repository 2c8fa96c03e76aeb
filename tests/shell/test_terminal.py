"""`tty`, with real programs."""

import sys

import pytest

pytestmark = pytest.mark.slow


class Session:
    def __init__(self, shell, *command):
        self.shell, self.handle = shell, shell.job(list(command), tty=True)

    def until(self, end):
        text = ""
        for _ in range(30):
            text += self.shell.data("read_output", handle=self.handle, wait=1, until="output")["stdout"]
            if text.endswith(end):
                return text
        raise AssertionError(text)

    def type(self, text, until):
        self.shell.ok("send_input", handle=self.handle, text=text)
        return self.until(until)

    def end(self, **input):
        self.shell.ok("send_input", handle=self.handle, **input)
        return self.shell.data("read_output", handle=self.handle, wait=30)


def test_only_a_command_that_asks_has_a_terminal(shell):
    command = "test -t 0 -a -t 1 -a -t 2 && stty size </dev/tty && printf '\\033[31mred\\033[0m\\n' >&2"
    result = shell.run(command, tty=True)
    assert (result["exit_code"], result["stdout"], result["stderr"]) == (0, "50 160\nred\n", "")
    assert shell.run(command)["exit_code"] == 1


def test_pythons_repl(shell):
    repl = Session(shell, sys.executable, "-q")
    repl.until(">>> ")
    assert repl.type("6 * 7\n", "42\n>>> ") == "6 * 7\n42\n>>> "
    line = f"len('{'x' * 400}')"
    assert repl.type(line + "\n", "400\n>>> ") == f"{line}\n400\n>>> "
    repl.type("import time; print('asleep'); time.sleep(100)\n", "\nasleep\n")
    assert "KeyboardInterrupt" in repl.type("\x03", ">>> ")
    repl.type("1 + 1\n", "2\n>>> ")
    assert repl.end(text="\x04")["exit_code"] == 0


def test_nodes_repl(shell):
    repl = Session(shell, "node")
    repl.until("> ")
    assert repl.type("[6 * 7, 'a']\n", "]\n> ") == "[6 * 7, 'a']\n[ 42, 'a' ]\n> "
    assert repl.type("\x1b[A\n", "]\n> ").endswith("[6 * 7, 'a']\n[ 42, 'a' ]\n> ")
    assert repl.end(close=True)["exit_code"] == 0


def test_a_password_is_not_echoed(shell):
    prompt = Session(shell, sys.executable, "-c", "import getpass; print(len(getpass.getpass()))")
    assert prompt.until(": ") == "Password: "
    result = prompt.end(text="sesame\n")
    assert (result["exit_code"], result["stdout"]) == (0, "\n6\n")


def test_a_full_screen_program(shell):
    code = "import curses; print(curses.wrapper(lambda s: (s.addstr(2, 4, 'Press a key'), s.getkey())[1]))"
    program = Session(shell, sys.executable, "-c", code)
    assert program.until("key\n") == "    Press a key\n"
    assert program.end(text="q")["stdout"] == "q\n"


def test_stdin_is_typed_and_then_ends(shell):
    assert shell.run("wc -l", stdin="a\r\nb\n", tty=True, timeout=20)["stdout"] == "a\nb\n2\n"


def test_no_pager_waits(shell):
    result = shell.run("git -c core.pager='sleep 100' -p config --list", tty=True, timeout=20)
    assert result["exit_code"] == 0
    assert "core.pager=sleep 100\n" in result["stdout"]


def test_progress_does_not_use_up_the_output(shell):
    result = shell.run("printf '\\r\\033[K%s of 4000 done' $(seq 4000); echo", tty=True)
    assert (result["stdout"], result["truncated"]) == ("4000 of 4000 done\n", False)


def test_a_flood_is_cut(shell):
    result = shell.run("seq 200000", tty=True)
    assert result["truncated"] and len(result["stdout"]) <= 64 << 10
    assert result["stdout"].startswith("1\n2\n") and result["stdout"].endswith("\n199999\n200000\n")


def test_a_failure_is_explained_as_without_a_terminal(shell):
    result = shell.run(["cat", str(shell.top / "outside/secret")], tty=True)
    assert "--read-only" in result["denials"][0]["message"]
