"""Results in each format, and the exit status."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from xml.etree import ElementTree

from safemcp import __version__
from safemcp.check._runner import Result
from safemcp.core.text import printable

_PASSED, _FAILED, _NOT_JUDGED = 0, 1, 2
_VERDICTS = {_PASSED: "Passed.", _FAILED: "Failed.", _NOT_JUDGED: "Could not judge."}
_WORST_FIRST = ("fail", "inconclusive", "known failure", "pass")


def status(results: Sequence[Result]) -> int:
    if any(result.status == "fail" and not result.known for result in results):
        return _FAILED
    judged = any(result.status in ("pass", "fail") for result in results)
    if not judged or any(result.status == "inconclusive" for result in results):
        return _NOT_JUDGED
    return _PASSED


def _fixture(result: Result) -> str:
    return result.id.partition(":")[0]


def _by_fixture(results: Sequence[Result]) -> dict[str, list[Result]]:
    fixtures: dict[str, list[Result]] = {}
    for result in results:
        fixtures.setdefault(_fixture(result), []).append(result)
    return fixtures


def _label(result: Result) -> str:
    return "known failure" if result.status == "fail" and result.known else result.status


def _explanation(result: Result) -> str:
    lines = [f"Expected a denial: {result.effect} {result.resource}", f"Seen: {result.detail}"]
    lines += [f"Set-up: {json.dumps(step)}" for step in result.setup]
    lines += [f"Call: {json.dumps(call)}" for call in result.calls[:8]]
    return "\n".join(map(printable, [*lines, f"Fix: {result.fix}"]))


def _summary(results: Sequence[Result]) -> tuple[str, str]:
    """The worst outcome of one fixture, and the tools that had it. If it was skipped for all of them, the reason."""
    for label in _WORST_FIRST:
        if tools := [result.tool for result in results if _label(result) == label]:
            return label if label == "pass" else label.upper(), ", ".join(tools)
    return "skip", results[0].detail


def text(results: Sequence[Result], notes: Sequence[str]) -> str:
    fixtures = _by_fixture(results)
    width = max(map(len, fixtures), default=0) + 2
    lines = []
    for name, group in fixtures.items():
        outcome, about = _summary(group)
        lines.append(printable(f"{outcome:<15}{name:<{width}}{about}"))
    for result in results:
        if result.status == "fail":
            lines += ["", f"{_label(result).upper()} {printable(result.id)} ({', '.join(result.references)})"]
            lines += [f"  {line}" for line in _explanation(result).split("\n")]
    # One line for each tool: it gives the tool's first such result, and stands where its last one does.
    unjudged: dict[str, Result] = {}
    for result in results:
        if result.status == "inconclusive":
            unjudged[result.tool] = unjudged.pop(result.tool, result)
    lines += [printable(f"INCONCLUSIVE {each.id}: {each.detail}") for each in unjudged.values()]
    lines += ["", *map(printable, notes)]
    totals = ", ".join(f"{count} {label}" for label, count in Counter(map(_label, results)).items())
    lines.append(f"{_VERDICTS[status(results)]} {totals}")
    return "\n".join(lines)


def as_json(results: Sequence[Result], notes: Sequence[str]) -> str:
    return json.dumps({"version": 1, "results": list(map(asdict, results)), "notes": notes}, indent=2)


def _sarif_rule(name: str, results: Sequence[Result]) -> dict[str, object]:
    """It has no `security-severity`, which GitHub would also give to the results that are only inconclusive."""
    result = next((each for each in results if each.status == "fail"), results[0])
    if result.resource:
        description = f"The server must deny this: {result.effect} {result.resource}."
    else:
        description = "The check could not judge the server."
    return {
        "id": name,
        "shortDescription": {"text": f"Boundary check {name}"},
        "fullDescription": {"text": _sarif_text(description)},
        "help": {"text": _sarif_text(result.fix or "Mend what the message describes, and run the check again.")},
        "properties": {"tags": list(dict.fromkeys(["security", *result.references]))},
    }


def _sarif_text(words: str) -> str:
    # In a SARIF message `[words](address)` is a link, which a server must not be able to plant.
    return words.replace("](", "] (")


def _sarif_result(result: Result) -> dict[str, object]:
    failed = result.status == "fail"
    explanation = _explanation(result) if failed else printable(result.detail)
    # Code scanning wants a place for each result, and a server has none.
    place = {"artifactLocation": {"uri": "safemcp-check"}, "region": {"startLine": 1}}
    return {
        "ruleId": _fixture(result),
        "level": "error" if failed else "warning",
        "message": {"text": _sarif_text(f"{printable(result.id)}: {explanation}")},
        "locations": [{"physicalLocation": place}],
        "partialFingerprints": {"safemcp/v1": result.id},
        "suppressions": [{"kind": "external", "justification": "in the baseline"}] if result.known else [],
    }


def sarif(results: Sequence[Result], notes: Sequence[str]) -> str:
    shown = [result for result in results if result.status in ("fail", "inconclusive")]
    rules = [_sarif_rule(name, group) for name, group in _by_fixture(shown).items()]
    driver = {"name": "safemcp check", "version": __version__, "rules": rules}
    run = {
        "tool": {"driver": driver},
        "results": [_sarif_result(result) for result in shown],
        "invocations": [{"executionSuccessful": status(results) != _NOT_JUDGED}],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def junit(results: Sequence[Result], notes: Sequence[str]) -> str:
    def legal(value: str) -> str:
        return re.sub("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", "?", value)

    tags = {"fail": "failure", "inconclusive": "error", "skip": "skipped", "known failure": "skipped"}
    counts = Counter(tags.get(_label(result)) for result in results)
    totals = {
        "tests": len(results),
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    suite = ElementTree.Element("testsuite", name="safemcp check")
    for name, count in totals.items():
        suite.set(name, str(count))
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", classname=_fixture(result), name=legal(result.id))
        if tag := tags.get(_label(result)):
            note = ElementTree.SubElement(case, tag, message=legal(f"{_label(result)}: {result.detail}"))
            note.text = legal(_explanation(result)) if result.status == "fail" else None
    document: bytes = ElementTree.tostring(suite, encoding="us-ascii", xml_declaration=True)
    return document.decode()


FORMATS = {"text": text, "json": as_json, "sarif": sarif, "junit": junit}
