"""An outcome as SARIF 2.1.0, with what GitHub's code scanning asks for.

GitHub takes an alert's security severity from its rule, and one of our rules has findings of several severities. So
SARIF gets a rule for each: `host-mount` at the rule's usual severity, and `host-mount/low` and the like for the others.
"""

import json
import os
from pathlib import Path
from urllib.parse import quote

from safemcp import __version__
from safemcp.audit.model._finding import Finding, Severity, Unreadable
from safemcp.audit.reports._outcome import Outcome
from safemcp.audit.reports._text import about, printable
from safemcp.audit.rules._catalog import RULES

_LEVELS = {
    Severity.INFO: "note",
    Severity.LOW: "note",
    Severity.MEDIUM: "warning",
    Severity.HIGH: "error",
    Severity.CRITICAL: "error",
}
# One score from each of GitHub's bands. Zero means no security severity.
_SCORES = {
    Severity.INFO: "0.0",
    Severity.LOW: "2.0",
    Severity.MEDIUM: "5.0",
    Severity.HIGH: "8.0",
    Severity.CRITICAL: "9.5",
}


def sarif(outcome: Outcome) -> str:
    findings = [*outcome.findings, *(finding for finding, _ in outcome.waived)]
    rated = {(name, rule.severity) for name, rule in RULES.items()}
    rated |= {(finding.rule, finding.severity) for finding in findings}
    rules = [_rule(name, severity) for name, severity in sorted(rated)]

    results = [_result(finding) for finding in outcome.findings]
    for finding, reason in outcome.waived:
        results.append(_result(finding) | {"suppressions": [{"kind": "external", "justification": printable(reason)}]})

    notifications = [_located(error, "error", f"Not audited: {error.reason}.") for error in outcome.not_audited]
    notifications += [_located(note, "note", about(note)) for note in outcome.notes]
    run = {
        "tool": {"driver": {"name": "safemcp audit", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": not outcome.not_audited, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule_id(name: str, severity: Severity) -> str:
    return name if severity == RULES[name].severity else f"{name}/{severity!s}"


def _rule(name: str, severity: Severity) -> dict[str, object]:
    rule = RULES[name]
    return {
        "id": _rule_id(name, severity),
        "name": name,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": f"{rule.summary}. {rule.danger}"},
        "help": {"text": f'{rule.remedy} To accept a finding, add a waiver with rule = "{name}".'},
        "defaultConfiguration": {"level": _LEVELS[severity]},
        "properties": {"tags": ["security"], "security-severity": _SCORES[severity]},
    }


def _result(finding: Finding) -> dict[str, object]:
    properties = {
        "rule": finding.rule,
        "severity": str(finding.severity),
        "security-severity": _SCORES[finding.severity],
    }
    result = _located(finding, _LEVELS[finding.severity], about(finding), f"Fix: {finding.fix}")
    return result | {"ruleId": _rule_id(finding.rule, finding.severity), "properties": properties}


def _located(item: Finding | Unreadable, level: str, *lines: str) -> dict[str, object]:
    uri = Path(item.file).as_uri() if os.path.isabs(item.file) else quote(os.fsencode(item.file))
    place = {"artifactLocation": {"uri": uri}, "region": {"startLine": max(item.line, 1)}}
    # In a SARIF message `[words](address)` is a link, which an audited file must not be able to plant.
    text = "\n".join(map(printable, lines)).replace("](", "] (")
    return {"level": level, "message": {"text": text}, "locations": [{"physicalLocation": place}]}
