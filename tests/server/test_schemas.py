"""What clients are shown and may send: for every tool of the bundled servers, and for the shapes that authors write."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import peers
from wire import Wire, script, text_of

PLAIN = {"type", "description", "default", "enum", "properties", "required", "items", "anyOf", "pattern"}
PLAIN |= {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
EXTRAS = ["explanation", "random_string", "reason", "comment", "description", "toolCallId", "sessionId", "zebra"]
CONVERT = """
import json, sys
from google.genai import _mcp_utils
from mcp.types import Tool

tools = _mcp_utils.mcp_to_gemini_tools([Tool.model_validate(tool) for tool in json.load(sys.stdin)])
print(json.dumps([list(tool.function_declarations[0].parameters.properties or {}) for tool in tools]))
"""


@pytest.fixture(scope="module", params=["filesystem", "git", "shell"])
def bundled(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundled")
    flags = [directory]
    if request.param == "git":
        subprocess.run(["git", "init", "--quiet", directory], check=True)
        # The host gets the remote tools listed. The repository has no remote, so nothing connects.
        flags = ["-r", directory, "--allow-host", "remote.invalid"]
    with Wire(script(f"safemcp-{request.param}"), *flags) as wire:
        yield wire


@pytest.fixture(scope="module")
def shapely(home):
    with Wire(sys.executable, Path(__file__).with_name("shapely_server.py"), home) as wire:
        yield wire


@pytest.fixture(scope="module")
def files(home):
    with Wire(script("safemcp-filesystem"), home) as wire:
        yield wire


def nodes(schema):
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for each in [*inner, *(schema[key] for key in ["items"] if key in schema)]:
        yield from nodes(each)


def example(schema):
    """The least that fits."""
    schema = schema.get("anyOf", [schema])[0]
    match schema["type"]:
        case "object":
            return {name: example(schema["properties"][name]) for name in schema.get("required", ())}
        case "array":
            return [example(schema["items"])]
        case "string":
            return schema.get("enum", ["true"])[0]  # a harmless command, and as good a name as any
    return schema.get("minimum", 1)


def misspellings(name):
    yield name.upper()
    yield name.removesuffix("s") if name.endswith("s") else name + "s"
    yield name[0] + name[2] + name[1] + name[3:]
    yield name[:-2] + name[-1]
    yield "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)
    yield name.replace("_", "-")


@pytest.mark.slow
def test_every_schema_is_plain(bundled):
    for name, tool in bundled.tools().items():
        for node in nodes(tool["inputSchema"]):
            assert set(node) <= PLAIN, name
            assert node.get("type", "anyOf" in node) in (
                True,
                "object",
                "array",
                "string",
                "integer",
                "number",
                "boolean",
            )
            assert node.get("default", "") is not None, name
        for node in nodes(tool.get("outputSchema", {})):
            assert set(node) <= PLAIN, name
            assert node.get("type") != "null", name


@pytest.mark.slow
def test_every_tool_ignores_an_extra_argument_and_says_so(bundled):
    for name, tool in bundled.tools().items():
        arguments = example(tool["inputSchema"])
        result = bundled.call(name, **arguments, **dict.fromkeys(EXTRAS, "x"))
        *answer, note = result["content"]
        assert answer, name
        assert "Invalid arguments" not in text_of(result), name
        assert all(f"'{extra}'" in note["text"] for extra in EXTRAS), name
        if tool["annotations"]["readOnlyHint"]:
            assert result | {"content": answer} == bundled.call(name, **arguments), name
        if "outputSchema" in tool and not result.get("isError"):
            jsonschema.validate(result["structuredContent"], tool["outputSchema"])


def test_every_tool_refuses_a_near_miss(bundled):
    for name, tool in bundled.tools().items():
        arguments, real = example(tool["inputSchema"]), tool["inputSchema"]["properties"]
        for argument in real:
            for wrong in set(misspellings(argument)) - set(real):
                text = bundled.error(name, **arguments, **{wrong: "x"})
                assert f"Unknown argument '{wrong}'. Did you mean '{argument}'?" in text


def test_every_tool_that_changes_things_refuses_a_dry_run_that_it_does_not_have(bundled):
    for name, tool in bundled.tools().items():
        if not tool["annotations"]["readOnlyHint"]:
            assert "Unknown argument 'dry_run'" in bundled.error(name, **example(tool["inputSchema"]), dry_run=True)


@pytest.mark.slow
def test_every_argument_without_a_default_still_takes_null(bundled):
    for name, tool in bundled.tools().items():
        arguments, real = example(tool["inputSchema"]), tool["inputSchema"]["properties"]
        nulls = {argument: None for argument, schema in real.items() if "default" not in schema}
        assert "Invalid arguments" not in text_of(bundled.call(name, **nulls | arguments)), name


def converts(wire):
    tools = list(wire.tools().values())
    done = subprocess.run(
        [*peers.google_genai(), "-c", CONVERT], input=json.dumps(tools), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) == [list(tool["inputSchema"]["properties"]) for tool in tools]


@pytest.mark.peers
def test_google_genai_converts_every_tool(bundled):
    assert converts(bundled)


@pytest.mark.peers
def test_google_genai_converts_what_authors_write(shapely):
    assert converts(shapely)


@pytest.mark.slow
@pytest.mark.parametrize("extra", [{"dryRun": True}, {"mode": "append"}, {"overwrite": False}, {"start_line": 3}])
def test_an_argument_that_would_have_saved_a_file_is_not_ignored(files, home, extra):
    (home / "kept").write_text("a day's work")
    assert "nothing was done" in files.error("write_file", path="kept", content="new", **extra)
    assert (home / "kept").read_text() == "a day's work"
    assert files.call("get_file_info", path="kept", **extra)["content"][-1]["text"].startswith("\nNote: ignored")


def test_a_remark_is_no_typo(files, home):
    files.ok("write_file", path="remarked", content="text", context="why")
    assert (home / "remarked").read_text() == "text"


def test_nested_arguments_follow_the_same_rules(files, home):
    (home / "edited").write_text("a b")
    edits = [{"oldText": "a", "newText": "c", "reason": "x"}, {"oldText": "b", "newText": "d", "reason": "y"}]
    text = files.error("edit_file", path="edited", edits=[edits[0] | {"replace_all": True}])
    assert "'edits.0.replace_all'. Did you mean 'replaceAll'?" in text
    note = files.call("edit_file", path="edited", edits=edits)["content"][-1]["text"]
    assert note == "\nNote: ignored 'edits.0.reason'. edit_file has no such argument."
    assert (home / "edited").read_text() == "c d"


def test_an_ignored_argument_is_no_part_of_an_operation(files, home):
    call = {"path": "once", "content": "x", "append": True, "operation_id": "once"}
    first = files.call("write_file", **call, explanation="a")
    assert files.call("write_file", **call)["content"] == first["content"][:-1]
    assert files.call("write_file", **call, explanation="b")["content"] == first["content"]
    assert (home / "once").read_text() == "x"


def test_a_name_in_a_note_stays_text(files):
    note = files.call("list_allowed_directories", **{"a\n\x1b[2J" + "b" * 5000: 1})["content"][-1]["text"]
    assert note.strip().isprintable()
    assert len(note) < 300


def test_other_keywords_are_respelled_or_described_and_still_enforced(shapely):
    fields = shapely.tools()["draw"]["inputSchema"]["properties"]["drawing"]["properties"]
    circle, square = (each["properties"] for each in fields["tagged"]["anyOf"])
    assert circle["kind"] == {"type": "string", "enum": ["circle"]}
    assert circle["radius"] == {"type": "number", "minimum": 0, "description": "Above 0."}
    assert square["side"] == {"type": "integer", "minimum": 1, "maximum": 9, "description": "multipleOf: 2."}
    assert fields["labels"]["additionalProperties"]["properties"] == {"title": {"type": "string"}}
    assert fields["corner"]["items"] == {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    assert fields["day"] == {"type": "string", "description": 'format: "date".'}
    assert fields["width"] == {"type": ["integer", "null"], "default": 1}
    assert "greater than 0" in shapely.error("draw", drawing={"tagged": {"kind": "circle", "radius": 0}})


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("draw", {"drawing": {"width": None}}),
        ("draw", {"drawing": {"tagged": {"kind": "square", "side": 2}, "corner": [1, "a"], "colour": "red"}}),
        ("grow", {"tree": {"children": [{"children": [{}]}]}}),
    ],
)
def test_arguments_and_results_fit_the_published_schemas(shapely, tool, arguments):
    listed = shapely.tools()[tool]
    jsonschema.validate(arguments, listed["inputSchema"])
    jsonschema.validate(shapely.call(tool, **arguments)["structuredContent"], listed["outputSchema"])


@pytest.mark.parametrize("tool", ["draw", "draw_isolated"])
@pytest.mark.parametrize(
    ("drawing", "where"),
    [
        ({"tagged": {"kind": "circle", "radius": 1, "why": 1}}, "tagged.why"),
        ({"either": [{"kind": "square", "side": 2, "why": 1}]}, "either.0.why"),
        ({"labels": {"top": {"title": "a", "why": 1}}}, "labels.top.why"),
    ],
)
def test_an_extra_argument_is_found_in_any_shape(shapely, tool, drawing, where):
    answer, note = shapely.call(tool, drawing=drawing)["content"]
    assert "why" not in answer["text"]
    assert note["text"] == f"\nNote: ignored 'drawing.{where}'. {tool} has no such argument."


def test_a_near_miss_is_found_in_a_model_that_contains_itself(shapely):
    assert "Did you mean 'children'?" in shapely.error("grow", tree={"children": [{"children": [{"Children": []}]}]})
