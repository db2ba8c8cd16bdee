"""What we have to say about a node."""

from typing import Literal

from remediate.model.record import Record

Severity = Literal["fault", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("fault", "warning", "note")  # the gravest first


class Finding(Record):
    cause: str
    evidence: str
    next_step: str = ""
    # A fault was seen, or is certain from the state; a warning is a suspect or a risk.
    severity: Severity = "fault"
    cured: bool = False


class Refused(Exception):
    """Going on would be unsafe or pointless. Nothing was changed."""

    def __init__(self, cause: str, evidence: str, next_step: str, severity: Severity = "fault") -> None:
        super().__init__(evidence)
        self.finding = Finding(cause=cause, evidence=evidence, next_step=next_step, severity=severity)

    @classmethod
    def over(cls, finding: Finding) -> "Refused":
        return cls(finding.cause, finding.evidence, finding.next_step, finding.severity)
