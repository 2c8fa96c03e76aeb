"""The sandbox's denial and ordinary-work suites, in a microVM. Tests with the same policy share a guest.

Emulating them all takes too long for CI, which runs a selection. Set EVERY_MICROVM_TEST=1 for the rest.
"""

import inspect
import itertools
import os
import shutil
from dataclasses import replace

import pytest

from safemcp import Policy, Sandbox
from sandbox import test_denials, test_ordinary_work
from sandbox.conftest import Shell

pytestmark = [pytest.mark.microvm, pytest.mark.timeout(3000)]

SELECTED = """
    nothing_outside_is_read there_are_no_capabilities_and_no_new_namespaces no_socket_of_the_hosts_is_reached-tcp
    no_socket_of_the_hosts_is_reached-unix-in-grant the_supervisor_is_out_of_reach a_read_only_command_changes_nothing
    git_that_only_reads pipes_signals_and_devices its_own_processes_talk_over_sockets-socket.AF_UNIX,'s' make_and_gcc
    pytest_and_asyncio started_as_root_it_becomes_the_owner
"""
REFUSED = ("only_the_listed_programs_run", "a_listed_program_still_runs_after_an_upgrade")  # they need `programs`


def cases():
    for module in (test_denials, test_ordinary_work):
        for name, test in vars(module).items():
            if not name.startswith("test_") or name.endswith(REFUSED):
                continue
            marks = getattr(test, "pytestmark", [])
            axes = dict(mark.args for mark in marks if mark.name == "parametrize" and mark.args[0] != "column")
            for values in itertools.product(*axes.values()):
                label = "-".join([name.removeprefix("test_"), *map(str, values)]).replace(" ", "")
                if label in SELECTED.split() or os.environ.get("EVERY_MICROVM_TEST"):
                    others = [mark for mark in marks if mark.name != "parametrize"]
                    yield pytest.param(test, dict(zip(axes, values, strict=True)), id=label, marks=others)


class Guests:
    """One at a time, but for a test that makes several."""

    def __init__(self, work):
        self.work = work
        self.shared = None

    def boot(self, options=None, **policy):
        policy = Policy(**{"write": [self.work]} | policy)
        return Sandbox(
            replace(policy, commands=replace(policy.commands, runtime="microvm", emulate=True)), **options or {}
        )

    def close_shared(self):
        if self.shared:
            self.shared.close()
        self.shared = None


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    (work := tmp_path_factory.mktemp("shared") / "work").mkdir()
    guests = Guests(work)
    yield guests
    guests.close_shared()


@pytest.fixture
def column():
    return "namespaces-microvm"


@pytest.fixture
def work(guests):
    for path in guests.work.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    yield guests.work
    os.chown(guests.work, os.getuid(), os.getgid())


@pytest.fixture
def outside(guests):
    (outside := guests.work.with_name("outside")).mkdir()
    (outside / "secret").write_text("canary")
    yield outside
    shutil.rmtree(outside)


@pytest.fixture
def make(guests, work, request):
    def surroundings():
        return os.environ["PATH"], os.environ["HOME"], work.stat().st_uid

    usual = surroundings()

    def make(**policy):
        if any(policy.values()) or surroundings() != usual or "home_and_temp" in request.node.name:
            guests.close_shared()
            sandbox = guests.boot(**policy)
            request.addfinalizer(sandbox.close)
            return Shell(sandbox)
        guests.shared = guests.shared or guests.boot()
        return Shell(guests.shared)

    return make


@pytest.fixture
def sh(make):
    return make()


@pytest.mark.parametrize(("test", "given"), list(cases()))
def test_in_a_microvm(request, test, given):
    names = inspect.signature(test).parameters
    test(**{name: given[name] if name in given else request.getfixturevalue(name) for name in names})


def test_the_selection_names_tests_that_exist():
    assert set(SELECTED.split()) <= {case.id for case in cases()}
