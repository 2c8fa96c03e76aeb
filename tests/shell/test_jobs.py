import fcntl

import pytest

from waiting import eventually


def test_a_conversation_returns_only_what_is_new(shell):
    handle = shell.job("while read line; do echo got $line; done; exit 4")
    assert shell.ok("read_output", handle=handle) == "[Still running; no new output]"
    for word in ("one", "two"):
        shell.ok("send_input", handle=handle, text=f"{word}\n")
        result = shell.data("read_output", handle=handle, wait=60, until="output")
        assert (result["stdout"], result["exit_code"]) == (f"got {word}\n", None)
    shell.ok("send_input", handle=handle, close=True)
    for _ in range(2):
        assert shell.ok("read_output", handle=handle, wait=60) == "[Exit code 4]"
    assert "has ended" in shell.error("send_input", handle=handle, text="late")


def test_a_character_is_never_split_across_reads(shell):
    handle = shell.job(r"printf 'a\xe2\x82'; read; printf '\xac'")
    assert shell.data("read_output", handle=handle, wait=60, until="output")["stdout"] == "a"
    shell.ok("send_input", handle=handle, text="\n")
    assert shell.data("read_output", handle=handle, wait=60)["stdout"] == "€"


def test_waiting_gives_up_and_a_timeout_applies_if_given(shell):
    handle = shell.job("sleep 100", timeout=1000)
    for until in ("end", "output"):
        assert shell.data("read_output", handle=handle, wait=0.05, until=until)["exit_code"] is None
    assert shell.ok("stop_command", handle=handle) == "[Exit code 143, SIGTERM]"
    assert shell.data("read_output", handle=shell.job("sleep 100", timeout=0.1), wait=60)["timed_out"]


@pytest.mark.slow
def test_a_job_outlasts_the_policy_timeout_but_not_the_server(serve, tmp_path):
    def is_free(file):
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
        except BlockingIOError:
            return False

    with open(tmp_path / "lock", "w") as lock:
        with serve(tmp_path, "--timeout", "0.2") as shell:
            handle = shell.job("setsid flock lock sh -c 'sleep 1; echo held; sleep 100' & wait")
            assert shell.data("read_output", handle=handle, wait=60, until="output")["stdout"] == "held\n"
            assert not is_free(lock)
        eventually(lambda: is_free(lock))


def test_a_hint_comes_once_at_the_end_even_if_its_cause_was_read_earlier(shell):
    handle = shell.job("cat ../outside/secret 2>&1 | cat; read; exit 1")
    assert shell.data("read_output", handle=handle, wait=60, until="output")["denials"] == []
    shell.ok("send_input", handle=handle, close=True)
    assert "--read-only" in shell.ok("read_output", handle=handle, wait=60)
    assert shell.data("read_output", handle=handle)["denials"] == []


@pytest.mark.slow
def test_the_table_is_bounded_and_forgets_the_oldest_finished_job(serve, tmp_path):
    with serve(tmp_path) as shell:
        handles = [shell.job(["cat"]) for _ in range(64)]
        assert len(set(handles)) == 64 and min(map(len, handles)) >= 32
        assert "stop_command" in shell.error("start_command", command="touch made")
        for handle in (handles[9], handles[5]):
            shell.ok("stop_command", handle=handle)
        shell.job(["cat"])
        assert "No job has that handle" in shell.error("read_output", handle=handles[5])
        assert [shell.data("read_output", handle=handles[at])["exit_code"] for at in (0, 9)] == [None, 143]
    assert not (tmp_path / "made").exists()
