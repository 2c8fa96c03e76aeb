"""An outcome as JSON. Everything outside ASCII is escaped, so it is safe on a terminal."""

import json

from safemcp.audit.model._finding import Finding
from safemcp.audit.reports._outcome import Outcome
from safemcp.audit.reports._text import about


def _fields(finding: Finding) -> dict[str, object]:
    return {
        "rule": finding.rule,
        "severity": str(finding.severity),
        "file": finding.file,
        "line": finding.line,
        "subject": finding.subject,
        "message": finding.message,
        "fix": finding.fix,
    }


def as_json(outcome: Outcome) -> str:
    document = {
        "findings": [_fields(finding) for finding in outcome.findings],
        "waived": [_fields(finding) | {"reason": reason} for finding, reason in outcome.waived],
        "not_audited": [{"file": item.file, "line": item.line, "reason": item.reason} for item in outcome.not_audited],
        "notes": [{"file": item.file, "line": item.line, "message": about(item)} for item in outcome.notes],
    }
    return json.dumps(document, indent=2)
