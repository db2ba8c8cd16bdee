"""The text that a user without root hands to the machine's administrator. Pure."""

from collections.abc import Sequence

from remediate.model.advice import REPAIR, VERIFY
from remediate.model.report import PlannedChange
from remediate.report import messages, plain_words, way_round
from remediate.report.situation import Messages, Situation

FILE = "remediate-for-administrator.txt"


def request(now: Situation, changes: Sequence[PlannedChange], time: str) -> Messages:
    node = now.node
    machine = [node.board, node.distribution, f"Linux {node.kernel}", node.driver and f"driver {node.driver}"]
    yield "Request", f"Please look at the GPUs of {node.name}. They were tested without root at {time}."
    yield "Machine", f"{', '.join(filter(None, machine))}."
    yield from messages.problem(now)
    yield "Measured", f"{node.verification.summary}."
    yield from (("Evidence", f"{each.cause}: {each.evidence}.") for each in now.suspects[:2])
    for change in changes[:1]:
        action = plain_words.action([change.fix], change.summary)
        yield "Cure", f"The first thing to try is to {action}. {plain_words.cost([change.fix])}"
    yield from way_round.meanwhile(now)
    yield "To check", (VERIFY, ", which changes nothing.")
    yield "To repair", (REPAIR, ". It asks first, never reboots unasked, and keeps only what helps.")
