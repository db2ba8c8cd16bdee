"""What the meetings between nodes say of each of them, and of the whole. Pure."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, cast

from remediate.model import Cause, Finding, Verification
from remediate.model.advice import AGAIN, Parts
from remediate.model.cluster import NVLINK, Backend, Cluster, Meeting, MeetingStatus, Side
from remediate.model.verification import CheckResult, Result, Status, added_up
from remediate.planning.confirmation import IN_A_ROW
from remediate.planning.pairing import Pair, PairResults
from remediate.util.text import counted, listed

# When one side dies or gives up, the other hangs or gets an error.
MOST_TELLING_FIRST = ("corrupt", "crash", "hang", "no-connection", "error", "loss", "ok")
WORST_FIRST = ("fail", "unverified", "pass")
FACTS = ("cause", "advice", "runner", "user", "stand_in", "torch_version", "nccl_version")
WHAT_HAPPENS = {
    "corrupt": "data arrives corrupt",
    "hang": "collectives hang",
    "crash": "collectives crash",
    "slow": "collectives are slow",
    "loss": "packets are lost",
    "no-connection": "no connection can be made",
}
CHECK_NODE = (
    "Check this node's cards, cables, MTU and firewall (`ibstat`, `ip -s link`), and its switch's uplink "
    "if no node that passed shares that, then ",
    AGAIN,
    ".",
)
CHECK_PATH = ("Check the routes, firewall rules and switches between them, then ", AGAIN, ".")
CHECK_NVLINK = ("Check `nvidia-imex-ctl -N`, `nvidia-smi nvlink -s` and its switches, then ", AGAIN, ".")
CHECK_SPEED = "Check the switches and PCIe links. If that speed is right, set p2p_cluster_min_gb_per_s."
CHECK_ALL = (
    "Check what they share: the switch, the firewall (the check listens on p2p_cluster_port and on random "
    "ports), and p2p_cluster_interface. With a third node that works, the bad one can be named."
)


def meeting_of(round_number: int, sides: dict[str, Side], fabric: str = "") -> Meeting:
    node, side = min(
        sides.items(), key=lambda item: (MOST_TELLING_FIRST.index(item[1].status), not item[1].detail)
    )
    first, second = sides
    speeds = [each.gb_per_s for each in sides.values() if each.gb_per_s and side.status in ("ok", "loss")]
    return Meeting(
        round=round_number,
        nodes=(first, second),
        status=cast(MeetingStatus, "crash" if side.status == "error" else side.status),
        detail=side.detail and f"on {node}, {side.detail}",
        gb_per_s=min(speeds, default=None),
        transports=tuple(sorted({way for each in sides.values() for way in each.transports})),
        fabric=fabric,
    )


def of_node(
    node: str, fabrics: Sequence[PairResults], sides: Sequence[Side], backend: Backend
) -> tuple[Verification, list[Finding]]:
    """Judge a node by its worst fabric. `sides` are what it reported of each meeting, in order."""
    judged = {
        each: _judge(node, each, sides[-1] if sides else None, backend)
        for each in fabrics
        if node in each.links
    }
    worst = min(judged, key=lambda each: WORST_FIRST.index(judged[each][0]))
    result, failures = judged[worst][0], worst.failures_of(node)
    summary = "; ".join(dict.fromkeys(said for outcome, said, _ in judged.values() if outcome == result))
    meetings = [meeting for each in judged for meeting in each.meetings if node in meeting.nodes]
    shortfall = _commonest(failures).status if failures else "untested"
    is_slow = shortfall == "loss" or (worst.passes_of(node) and node not in worst.passed)
    check = CheckResult(
        name="cluster",
        status="ok" if result == "pass" else "slow" if is_slow else cast(Status, shortfall),
        detail=summary,
        gb_per_s=max((meeting.gb_per_s or 0 for meeting in worst.passes_of(node)), default=None),
        transports=tuple(sorted({way for meeting in meetings for way in meeting.transports})),
    )
    findings = list(dict.fromkeys(finding for _, _, found in judged.values() for finding in found))
    findings += [
        Finding.warning("link-errors", f"with {each.other_than(node)}: {each.detail}", CHECK_PATH)
        for each in meetings
        if each.status == "ok" and each.detail
    ]
    if result == "pass" and _networks_apart(fabrics):
        step = "Keep each job on one, or give one that spans them NCCL_NET=Socket."
        findings.append(Finding.warning("nodes-differ", _networks_apart(fabrics), step))
    return Verification(result=result, summary=summary, checks=(check,), **_facts(sides)), findings


def _facts(sides: Sequence[Side]) -> dict[str, Any]:
    """Gather what ran from all meetings, since a bad partner may cut one short before torch has loaded."""
    facts = {name: value for side in sides for name, value in side if name in FACTS and value}
    errors = added_up(count for side in sides for count in side.errors)
    return {**facts, "errors": errors, "gpus_tested": max((side.gpus_tested for side in sides), default=0)}


def _judge(
    node: str, results: PairResults, side: Side | None, backend: Backend
) -> tuple[Result, str, list[Finding]]:
    def ends(result: Result, cause: Cause, summary: str, advice: Parts) -> tuple[Result, str, list[Finding]]:
        if cause == "network" and results.fabric.startswith(NVLINK):
            summary, advice = f"in {results.fabric}, {summary}", CHECK_NVLINK
        return result, summary, [Finding.fault(cause, summary, advice)]

    failures, passes = results.failures_of(node), results.passes_of(node)
    cause: Cause = "link-errors" if failures and _commonest(failures).status == "loss" else "network"
    if node in results.bad_nodes:
        return ends("fail", cause, _describe(node, failures, ", which pass with others"), CHECK_NODE)
    if side and side.cause:
        return "unverified", side.detail, [Finding.fault(side.cause, side.detail, side.advice)]
    if results.split:
        return ends("unverified", "network", _of_split(results), CHECK_PATH)
    if node in results.passed and not results.is_settled(node):
        relapses = [meeting for meeting in results.proof_of(node) if meeting.status != "ok"]
        if relapses:
            summary = _describe(node, relapses, ", as in an earlier run, though it passes at times")
            return ends("fail", cause, summary, CHECK_NODE)
        summary = f"it was blamed in an earlier run, and has not yet passed {IN_A_ROW} times"
        return ends("unverified", "check-not-run", summary, (AGAIN, "."))
    if node in results.passed:
        partners = dict.fromkeys(meeting.other_than(node) for meeting in passes)
        used = f"NCCL and {results.fabric}" if backend == "nccl" else "gloo, with no GPU,"
        pairs = [_of_pair(node, results.between(pair)) for pair in results.bad_pairs if node in pair]
        return "pass", f"collectives over {used} passed with {listed(partners, 4)}", pairs
    if passes:
        best, due = max(meeting.gb_per_s or 0 for meeting in passes), results.due_gb_per_s(node)
        summary = f"collectives are slow: {best:.3g} GB/s at best, where {due:.3g} or more is due"
        return ends("unverified", "network", f"{summary}. No partner was seen to be faster", CHECK_SPEED)
    if failures:
        summary = f"{_describe(node, failures)}. Too few nodes pass to tell which is to blame"
        return ends("unverified", cause, summary, CHECK_ALL)
    summary = f"no other node on {results.fabric} was there to meet it"
    return ends("unverified", "check-not-run", summary, "Give this deploy two such nodes or more.")


def _of_split(results: PairResults) -> str:
    usual = _commonest([meeting for meeting in results.meetings if results.crosses_split(meeting)])
    groups = " and ".join(f"({listed(group)})" for group in results.split)
    return f"{WHAT_HAPPENS[usual.status]} between the groups {groups}, so suspect an uplink"


def _networks_apart(fabrics: Sequence[PairResults]) -> str:
    named = [
        f"{each.fabric} ({listed(each.links, 4)})" for each in fabrics if not each.fabric.startswith(NVLINK)
    ]
    return f"nodes on different fabrics did not meet: {' and '.join(named)}" if len(named) > 1 else ""


def _of_pair(node: str, meetings: Sequence[Meeting]) -> Finding:
    failures = [meeting for meeting in meetings if meeting.status != "ok"]
    when = " at times" if len(failures) < len(meetings) else ""
    return Finding.fault(
        "network", _describe(node, failures, f"{when}, though both pass with others"), CHECK_PATH
    )


def _commonest(failures: Sequence[Meeting]) -> Meeting:
    counts = Counter(meeting.status for meeting in failures)
    return max(failures, key=lambda meeting: counts[meeting.status])


def _describe(node: str, failures: Sequence[Meeting], remark: str = "") -> str:
    usual, partners = _commonest(failures), dict.fromkeys(meeting.other_than(node) for meeting in failures)
    return f"{WHAT_HAPPENS[usual.status]} with {listed(partners, 4)}{remark} ({usual.detail})"


def _of_fabric(results: PairResults) -> Iterator[str]:
    for node in results.bad_nodes:
        yield f"{node} is at fault: {WHAT_HAPPENS[_commonest(results.failures_of(node)).status]}."
    for pair in _blameless_pairs(results):
        status = next(meeting.status for meeting in results.between(pair) if meeting.status != "ok")
        yield f"Between {pair[0]} and {pair[1]}, {WHAT_HAPPENS[status]}; neither can be blamed."
    slow = [node for node in results.links if results.passes_of(node) and node not in results.passed]
    if results.split:
        yield f"The network is split: {_of_split(results)}."
    elif slow:
        yield f"Collectives are too slow for the links of {listed(slow)}."
    elif len(results.meetings) > 1 and not results.passed:
        yield "Every pair failed, so no node is blamed: the fault is in what they share, or in nearly all."


def _blameless_pairs(results: PairResults) -> list[Pair]:
    only = results.meetings if len(results.meetings) == 1 else []
    return results.bad_pairs or [meeting.nodes for meeting in only if meeting.status != "ok"]


def of_cluster(nodes: Sequence[str], fabrics: Sequence[PairResults], backend: Backend) -> Cluster:
    meetings = [meeting for each in fabrics for meeting in each.meetings]
    said = [
        f"On {each.fabric}: {text}" if fabrics[1:] else text for each in fabrics for text in _of_fabric(each)
    ]
    said += [f"The {_networks_apart(fabrics)}."] if _networks_apart(fabrics) else []
    rounds = max((meeting.round for meeting in meetings), default=0)
    met = {frozenset(meeting.nodes) for meeting in meetings}
    possible = counted(len(nodes) * (len(nodes) - 1) // 2, "pair")
    coverage = f"{len(met)} of {possible} of nodes met, in {counted(rounds, 'round')}, over {backend}."
    said.append(coverage if meetings else "No two nodes met.")
    return Cluster(
        backend=backend,
        rounds=rounds,
        meetings=tuple(meetings),
        bad_nodes=tuple(node for node in nodes if any(node in each.bad_nodes for each in fabrics)),
        bad_pairs=tuple(pair for each in fabrics for pair in _blameless_pairs(each)),
        groups=tuple(tuple(group) for each in fabrics for group in each.split),
        summary=" ".join(said),
    )
