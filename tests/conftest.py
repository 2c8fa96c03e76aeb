"""Settings for every test, and the choice of which tests run. CONTRIBUTING.md describes the markers."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

TESTS = Path(__file__).resolve().parent
NOT_QUICK = ("slow", "peers", "gvisor", "microvm", "root")

# Each marker's files and tests, by the start of their ids. Other folders carry their markers themselves.
MARKED_BY_ID = {
    "slow": (
        "tests/cli/test_command_line.py",
        "tests/cli/test_run.py",
        "tests/egress/test_commands.py",
        "tests/git/test_reading.py::test_a_file_that_needs_a_filter_",
        "tests/git/test_reading.py::test_a_pattern_cannot_run_",
        "tests/git/test_reading.py::test_output_past_the_cap_",
        "tests/git/test_reading.py::test_status_and_log_are_one_process_",
        "tests/release/test_stored.py::test_the_operations_",
        "tests/release/test_stored.py::test_the_policy_file_decides_",
        "tests/release/test_stored.py::test_the_profile",
        "tests/release/test_stored.py::test_the_stored_corpus_runs",
        "tests/release/test_surface.py::test_each_package_runs_",
        "tests/release/test_surface.py::test_flags",
        "tests/release/test_surface.py::test_the_fields_of_results_",
        "tests/release/test_surface.py::test_tools",
        "tests/sandbox/broker/test_walls.py",
        "tests/server/test_schemas.py",
        "tests/test_examples.py",
    ),
    "peers": ("tests/git/test_reference.py",),
    "also_as_root": ("tests/git/test_confinement.py",),
}
# Nearly every git test makes a repository and runs git many times, so all but these are slow.
QUICK_IN_GIT = (
    "tests/git/test_reading.py",
    "tests/git/test_writing.py::test_add_",
    "tests/git/test_writing.py::test_commit_",
    "tests/git/test_writing.py::test_reset_",
)
# Many files list the sandbox's columns, so those are marked here, once.
MARKED_BY_COLUMN = {"gvisor": "gvisor"} | dict.fromkeys(
    ("namespaces-abi2", "plain-abi2", "plain-resident", "namespaces-no-broker", "plain-no-broker"), "slow"
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Under nohup, or in the background, these are ignored, and what the tests start would inherit that. A handler is not.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help=f"also run the tests marked {', '.join(NOT_QUICK)}")
    parser.addoption("--leave-out", action="append", default=[], metavar="MARKER", help="deselect this marker's tests")


def names_tests(config):
    """Whether the command line names a test, a file or a folder within tests/."""
    paths = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    return any(TESTS in path.resolve().parents for path in paths)


def only_quick(config):
    return not (config.getoption("all") or config.getoption("markexpr") or names_tests(config))


def pytest_xdist_auto_num_workers(config):
    """What `-n auto` means. Each worker collects every test, which does not pay for a few of them."""
    if config.getoption("file_or_dir") or config.getoption("keyword") or config.getoption("capture") == "no":
        return 0
    return min(len(os.sched_getaffinity(0)), 8)


def pytest_report_header(config):
    if only_quick(config):
        return "Running the quick tests. For the others, name them or give --all."
    return None


def pytest_itemcollected(item):
    for marker, starts in MARKED_BY_ID.items():
        if item.nodeid.startswith(starts):
            item.add_marker(marker)
    if item.nodeid.startswith("tests/git/") and not item.nodeid.startswith(QUICK_IN_GIT):
        item.add_marker("slow")
    if hasattr(item, "callspec") and item.nodeid.startswith("tests/sandbox/"):
        column = item.callspec.params.get("column")
        if column in MARKED_BY_COLUMN:
            item.add_marker(MARKED_BY_COLUMN[column])
    if "world" in getattr(item, "fixturenames", ()) and item.nodeid.startswith("tests/network/"):
        item.add_marker("user_namespaces")  # tests/network/world.py is made of them
    if hasattr(item, "callspec") and "namespaces" in item.callspec.id.split("-"):
        item.add_marker("user_namespaces")


def pytest_collection_modifyitems(config, items):
    unwanted = list(config.getoption("leave_out"))
    if only_quick(config):
        unwanted += NOT_QUICK
    elif os.geteuid() != 0 and not names_tests(config):
        unwanted.append("root")
    kept, left_out = [], []
    for item in items:
        if any(item.get_closest_marker(marker) for marker in unwanted):
            left_out.append(item)
        else:
            kept.append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A contributor's machine may lack a program. CI may not: there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
