"""An outcome as text for a terminal."""

from collections import Counter

from safemcp.audit.model._finding import Finding, Severity, Unreadable
from safemcp.audit.reports._outcome import Outcome


def printable(words: str) -> str:
    """With controls, bidirectional overrides and all else that is invisible written as escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in words)


def _place(item: Finding | Unreadable) -> str:
    return f"{item.file}:{item.line}" if item.line else item.file


def about(finding: Finding) -> str:
    return f"{finding.subject}: {finding.message}" if finding.subject else finding.message


def text(outcome: Outcome) -> str:
    lines = []
    for finding in outcome.findings:
        lines.append(f"{_place(finding)}: {finding.severity!s} [{finding.rule}] {about(finding)}")
        lines.append(f"    Fix: {finding.fix}")
    lines += [f"{_place(item)}: waived [{item.rule}] {about(item)} Reason: {why}" for item, why in outcome.waived]
    lines += [f"{_place(note)}: note: {about(note)}" for note in outcome.notes]
    lines += [f"{_place(error)}: not audited: {error.reason}." for error in outcome.not_audited]
    lines.append(_summary(outcome))
    return "\n".join(map(printable, lines))


def _summary(outcome: Outcome) -> str:
    severities = Counter(finding.severity for finding in outcome.findings)
    counts = [f"{severities[level]} {level!s}" for level in reversed(Severity) if level in severities]
    if outcome.waived:
        counts.append(f"{len(outcome.waived)} waived")
    if outcome.not_audited:
        counts.append(f"{len(outcome.not_audited)} not audited")
    inputs = "1 input" if outcome.inputs == 1 else f"{outcome.inputs} inputs"
    return f"{inputs}: {', '.join(counts) or 'no findings'}."
