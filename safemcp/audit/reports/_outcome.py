"""The outcome of an audit: its findings in order, each once, with the waivers applied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date

from safemcp.audit.model._finding import NOTE, Finding, Severity, Unreadable
from safemcp.audit.reports._waivers import Waiver
from safemcp.audit.rules._secrets import redact


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    waived: list[tuple[Finding, str]] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    not_audited: list[Unreadable] = field(default_factory=list)
    inputs: int = 0

    def status(self, fail_on: Severity) -> int:
        if self.not_audited:
            return 2
        return 1 if any(finding.severity >= fail_on for finding in self.findings) else 0


def _reading_order(finding: Finding) -> tuple[str, int, int, str, str, str]:
    return finding.file, finding.line, -finding.severity, finding.rule, finding.subject, finding.message


def conclude(batches: Iterable[Sequence[Finding | Unreadable]], waivers: Sequence[Waiver]) -> Outcome:
    outcome = Outcome()
    findings: set[Finding] = set()
    errors: dict[tuple[str, int, str], Unreadable] = {}
    for batch in batches:
        outcome.inputs += 1
        findings.update(item for item in batch if isinstance(item, Finding))
        errors |= {(item.file, item.line, item.reason): item for item in batch if isinstance(item, Unreadable)}
    outcome.not_audited = [Unreadable(redact(reason), line, file) for file, line, reason in sorted(errors)]
    current = [waiver for waiver in waivers if waiver.expires >= date.today()]
    used = set()
    for finding in sorted(findings, key=_reading_order):
        if finding.rule == NOTE:
            outcome.notes.append(finding)
        elif covering := [waiver for waiver in current if waiver.covers(finding)]:
            used.update(covering)
            outcome.waived.append((finding, redact(covering[0].reason)))
        else:
            outcome.findings.append(finding)
    for waiver in waivers:
        if waiver not in used:
            state = "matches no finding" if waiver in current else f"expired on {waiver.expires}"
            message = f"The waiver for {waiver.rule} {state}."
            outcome.notes.append(Finding(NOTE, Severity.INFO, waiver.line, message, "", file=str(waiver.path)))
    return outcome
