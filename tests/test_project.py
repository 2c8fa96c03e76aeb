"""The shape of the project: its public names and the direction of its imports."""

import ast
import functools
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import safemcp
from safemcp.audit.readers.clients._known_clients import CLIENTS

PROJECT = Path(__file__).parent.parent
# A module may import only from its own layer and from those before it.
LAYERS = [
    *("core.text", "core.errors", "core.linux", "core.policy", "core.scope", "core.fs", "core.process", "core.confine"),
    *("core.egress", "core.sandbox", "config", "home", "records", "server", "check", "audit", "wrap", "cli"),
]
PUBLIC = """AccessDenied Call CommandLine CommandResult Commands ConfinementError Entry Glob Job Limits Policy
PolicyError Report Root SafeMCPError SafeServer Sandbox ToolError confine harden resolve_within"""


SOURCES = {
    ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): path
    for top, folder in ((PROJECT, "safemcp"), (PROJECT / "servers", "."))
    for path in (top / folder).rglob("*.py")
}
CORE = {name: path for name, path in SOURCES.items() if name.startswith("safemcp.core.")}


@functools.cache
def imports(path):
    """The dotted name of all that a file imports, also inside a function or only for type checking."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = next((name for name, file in SOURCES.items() if file == path.with_name("__init__.py")), None)
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return tuple(names)


def our_imports(module):
    found = {name if name in SOURCES else name.rpartition(".")[0] for name in imports(SOURCES[module])}
    return found & SOURCES.keys() - {module}


def layer(module):
    return next(index for index, name in enumerate(LAYERS) if f"{module}.".startswith(f"safemcp.{name}."))


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_the_public_names_are_deliberate_and_documented():
    assert safemcp.__all__ == PUBLIC.split()
    reference = (PROJECT / "docs/api.md").read_text()
    for name in safemcp.__all__:
        assert getattr(safemcp, name).__doc__
        assert f"`{name}" in reference


def test_imports_point_from_later_layers_to_earlier_ones():
    toolkit = [
        name for name in SOURCES if name.startswith("safemcp.") and name not in ("safemcp.core", "safemcp.__main__")
    ]
    assert len(toolkit) > 100
    for module in toolkit:
        for imported in our_imports(module):
            if imported == "safemcp":  # for its version
                assert layer(module) >= LAYERS.index("check"), module
            elif not imported.startswith("safemcp."):  # one of the servers
                assert module.startswith("safemcp.cli._serve"), module
            else:
                assert layer(imported) <= layer(module), f"{module} imports {imported}"


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter({module: our_imports(module) for module in SOURCES}).prepare()


def test_the_core_needs_no_protocol_or_validation_library():
    used = {name.partition(".")[0] for path in CORE.values() for name in imports(path)} - sys.stdlib_module_names
    assert used == {
        "safemcp",
        "anyio",
        "bracex",
        "cryptography",
        "dns",
        "h11",
        "idna",
        "platformdirs",
        "psutil",
        "pyseccomp",
        "re2",
    }
    loaded = python(f"import sys, {', '.join(CORE)}; print(*sys.modules)").split()
    assert not [name for name in loaded if name.startswith(("mcp", "pydantic", "httpx", "httpcore"))]


def test_there_is_one_door_to_the_kernel():
    for module, path in SOURCES.items():
        if not module.startswith("safemcp.core.linux."):
            doors = [name for name in imports(path) if re.search(r"^ctypes|\.(syscall|libc|prctl)$", name)]
            assert not doors, module
            assert "fcntl.ioctl" not in path.read_text(), module


def test_there_is_one_way_to_start_a_helper():
    forking = [module for module, path in SOURCES.items() if re.search(r"\bos\.fork\b", path.read_text())]
    assert sorted(forking) == ["safemcp.core.process.helper", "safemcp.core.sandbox.runtimes.interface"]


def test_the_cores_readme_names_every_module():
    readme = (PROJECT / "safemcp/core/README.md").read_text()
    assert not [
        path.name for path in CORE.values() if path.name != "__init__.py" and not re.search(rf"\b{path.name}", readme)
    ]


@pytest.mark.parametrize("folder", ["servers", "examples"])
def test_servers_and_examples_use_only_the_public_api(folder):
    names = (name.split(".") for path in (PROJECT / folder).rglob("*.py") for name in imports(path))
    used = {name[1] for name in names if name[0] == "safemcp"}
    assert used
    assert used <= {*safemcp.__all__, "__version__"}


def test_no_pattern_repeats_a_group_possessively():
    """Python before 3.11.5, as in Debian 12, can get `(?:...)*+` wrong. `(?>(?:...)*)` means the same."""
    for path in [*(PROJECT / "safemcp").rglob("*.py"), *(PROJECT / "servers").rglob("*.py")]:
        assert not re.search(r"[^(]\)[*+?]\+", path.read_text()), path


def test_nothing_needs_a_python_built_against_a_recent_libc():
    """conda's is built against an old one, and lacks these or does them the slow way."""
    lacking = r"\b(os|signal|socket)\.(memfd_create|pidfd_\w+|P_PIDFD|closerange|copy_file_range|statx|IPPROTO_MPTCP)"
    for path in [*(PROJECT / "safemcp").rglob("*.py"), *(PROJECT / "servers").rglob("*.py")]:
        assert not re.search(lacking, path.read_text()), path


def test_the_primitives_do_not_import_the_sdk():
    assert python("import sys; from safemcp import Root, confine; print('mcp' in sys.modules)") == "False\n"


def test_elsewhere_importing_works_and_confinement_is_a_clear_error():
    code = """
import os, sys
import re2, bracex, ctypes, platform, sysconfig
sysconfig.get_paths()
sys.platform = "darwin"
del os.O_PATH, os.O_TMPFILE
from safemcp import ConfinementError, Policy, Root, confine
for attempt in (lambda: confine(Policy()), lambda: Root(".")):
    try:
        attempt()
    except ConfinementError as error:
        print(error.code)
"""
    assert python(code) == "unsupported-platform\n" * 2


def test_the_files_of_every_client_that_the_audit_knows_are_protected(tmp_path):
    """A pattern is the end of a path. One that does not say where its directory is lies in ~/.config."""
    elsewhere = {
        "mcp.json": ".lmstudio/mcp.json",
        "amazonq/mcp.json": ".aws/amazonq/mcp.json",
        "gemini-extension.json": ".gemini/extensions/a/gemini-extension.json",
        "antigravity/mcp_config.json": ".gemini/antigravity/mcp_config.json",
    }
    patterns = [pattern for client in CLIENTS for pattern in client.files]
    assert len(patterns) > 20
    with safemcp.Root(tmp_path) as root:
        for pattern in patterns:
            name = elsewhere.get(pattern, pattern.replace("*", "_config"))
            with pytest.raises(safemcp.AccessDenied):
                root.check(f".config/{name}" if "/" in name and not name.startswith(".") else name, "write")
