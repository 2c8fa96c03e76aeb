import pytest

from waiting import eventually, gone
from wire import Wire, text_of

pytestmark = pytest.mark.slow


@pytest.fixture
def world(tmp_path):
    for name in ("project", "project/part", "project/.git", "other place"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "f").write_text(name)
    return tmp_path


def change(wire, *roots):
    wire.roots = [root if isinstance(root, str) else root.as_uri() for root in roots]
    wire.notify("notifications/roots/list_changed")


def test_roots_narrow_the_command_line_and_never_widen_it(toy_command, world):
    project, other = world / "project", world / "other place"
    with Wire(*toy_command(project), roots=[(project / "part").as_uri(), other.as_uri()]) as wire:
        assert wire.ok("read", path="f") == "project/part"
        assert "outside" in wire.error("read", path=str(project / "f"))
        assert "outside" in wire.error("read", path=str(other / "f"))
        for roots in ([world], [other], []):
            change(wire, *roots)
            assert wire.ok("read", path="f") == "project"
            assert "outside" in wire.error("read", path=str(other / "f"))
        assert "no client root overlaps" in wire.stderr
        change(wire, project / ".git")
        assert "protected" in wire.error("write", path="f")
    assert (project / ".git/f").read_text() == "project/.git"


def test_without_a_directory_the_roots_decide_and_the_kernel_follows(toy_command, world):
    project, other = world / "project", world / "other place"
    with Wire(*toy_command("--deny", "part"), roots=[project.as_uri()]) as wire:
        assert wire.ok("raw_read", path=str(project / "f")) == "project"
        assert wire.error("raw_read", path=str(other / "f")).startswith("EACCES")
        assert "denied path" in wire.error("read", path="part/f")
        first = int(wire.ok("pid"))
        change(wire, other)
        assert wire.ok("raw_read", path=str(other / "f")) == "other place"
        assert wire.error("raw_read", path=str(project / "f")).startswith("EACCES")
        eventually(lambda: gone(first))
        change(wire)
        assert "no directory is allowed" in wire.error("read", path=str(other / "f"))
        change(wire, project)
        last = int(wire.ok("pid"))
        wire.process.kill()
        eventually(lambda: gone(last))


def test_roots_as_clients_really_send_them(toy_command, world):
    (world / "link").symlink_to("project")
    roots = ["https://example.com/x", (world / "absent").as_uri(), (world / "link").as_uri(), world / "other place"]
    with Wire(*toy_command(), roots=roots) as wire:
        assert wire.ok("read", path=str(world / "link/f")) == wire.ok("read", path=str(world / "project/f"))
        assert wire.ok("read", path=str(world / "other place/f")) == "other place"


def test_no_directory_and_no_roots_says_what_to_do(toy_command):
    with Wire(*toy_command()) as wire:
        assert "Name a directory" in wire.error("read", path="f")
        assert "usage:" in wire.stderr


NOT_ROOTS = [{}, None, "x", [], {"roots": None}, {"roots": "x"}, {"roots": [1, {}]}, {"action": "decline"}]
MODERN = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {"roots": {}},
}


def test_a_retry_without_a_list_of_roots_is_sent_back_again(toy_command, world):
    with Wire(*toy_command(world / "project"), handshake=False) as wire:

        def retry(responses):
            call = {"name": "read", "arguments": {"path": "f"}, "inputResponses": responses, "_meta": MODERN}
            return wire.request("tools/call", call)["result"]

        for answer in NOT_ROOTS:
            for responses in (answer, {"roots": answer}, {"other": {"roots": []}}):
                assert retry(responses)["inputRequests"]["roots"]["method"] == "roots/list", responses
        assert text_of(retry({"roots": {"roots": [{"uri": (world / "project/part").as_uri()}]}})) == "project/part"
        assert text_of(retry({"roots": {"roots": []}})) == "project"


def test_a_call_fails_until_the_client_lists_its_roots(toy_command, world):
    failures = [{"error": {"code": -32603, "message": "not ready"}}]
    failures += [{"result": answer} for answer in NOT_ROOTS if isinstance(answer, dict)]
    with Wire(*toy_command(world / "project"), roots=[(world / "project/part").as_uri()]) as wire:
        for failure in [*failures, {"error": {"code": -32601, "message": "no longer"}}]:
            wire.roots_replies = [failure] * 2  # one may go to the notification, and one to the call
            assert "did not list them" in wire.error("read", path="f"), failure
            assert wire.ok("echo", text="needs no files") == "needs no files"
            wire.roots_replies = []
            assert wire.ok("read", path="f") == "project/part"
            wire.notify("notifications/roots/list_changed")


def test_silence_is_not_permission(toy_command, world):
    with Wire(*toy_command(world / "project"), roots=[(world / "project/part").as_uri()]) as wire:
        wire.roots_replies = [None]
        assert "did not list them" in wire.error("read", path="f")
        assert wire.ok("read", path="f") == "project/part"


def test_a_client_that_does_not_know_the_method_has_no_roots(toy_command, world):
    with Wire(*toy_command(world / "project"), roots=[]) as wire:
        wire.roots_replies = [{"error": {"code": -32601, "message": "Method not found"}}] * 2
        assert wire.ok("read", path="f") == "project"
