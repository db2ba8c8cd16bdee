"""Hold a node to `p2p_expect`. What it fell short of holds in later runs too, until it is met or set anew."""

from collections.abc import Iterator

from remediate.diagnosis import hardware
from remediate.diagnosis.evidence import Evidence
from remediate.diagnosis.links import RESEAT
from remediate.model import Cause, Finding, PciDevice
from remediate.model.findings import acknowledged
from remediate.model.pci import GENERATIONS
from remediate.model.specification import Shortfall

CAUSE: Cause = "below-spec"
ADVICE = {
    "gpus": f"{hardware.INSPECT}.",
    "nvlinks": "Run `nvidia-smi nvlink -s`, and have the bridge or the board checked.",
    "link_width": RESEAT,
    "link_generation": RESEAT,
    "rdma_ports": "Check the cards, their cables and the switch with `ibstat`.",
    "copy_gb_per_s": "Follow up the other findings, and compare the node's speeds with its siblings'.",
    "all_reduce_gb_per_s": "Follow up the other findings, and look for NCCL settings that limit it.",
}
Values = dict[str, float | None]  # by where each was read. None could not be


def unmet(evidence: Evidence) -> Iterator[Finding]:
    for each in shortfalls(evidence):
        problem = f"{each}, for {each.where}" if each.where else str(each)
        yield Finding.fault(CAUSE, problem, ADVICE[each.key], _if_remembered(evidence, each.key))


def _if_remembered(evidence: Evidence, key: str) -> str:
    if key in _asked(evidence):
        return ""
    return f" An earlier run asked for that. If less will do, set {key} anew in p2p_expect."


def owed(evidence: Evidence) -> dict[str, float]:
    """Return the keys to put on record: those that fall short, and those on record that went unmeasured."""
    recorded = _recorded(evidence)
    keys = {each.key: each.expected for each in shortfalls(evidence)}
    settings, count = evidence.settings, len(evidence.snapshot.gpus(evidence.settings.gpu_ids))
    wrong = (acknowledged(each, settings.acknowledged) for each in hardware.wrong_count(count, settings))
    if (settings.expect.gpus or 0) > count and any(each.severity == "fault" for each in wrong):
        keys["gpus"] = _asked(evidence)["gpus"]
    return keys | {key: expected for key, expected in _unmeasured(evidence).items() if key in recorded}


def shortfalls(evidence: Evidence) -> Iterator[Shortfall]:
    """Give the worst value of each key that is below what is expected."""
    for key, expected, values in _compared(evidence):
        for found, where in sorted((v, where) for where, v in values.items() if v is not None)[:1]:
            if found < expected:
                yield Shortfall(key=key, expected=expected, found=round(found, 2), where=where)


def unproven(evidence: Evidence) -> Finding | None:
    """Name the keys that could not be measured, since unknown is not enough."""
    key = next(iter(_unmeasured(evidence)), None)
    if key is None:
        return None
    advice = "That takes our own checks in place of a site's, with torch and NVML."
    if key in _asked(evidence):
        return Finding.fault(
            CAUSE, f"p2p_expect has {key}, which was not measured", advice, " Or take the key out."
        )
    problem = f"an earlier run found {key} below p2p_expect, and it was not measured"
    return Finding.fault(CAUSE, problem, advice, f" Or name {CAUSE} in p2p_acknowledged, once.")


def _unmeasured(evidence: Evidence) -> dict[str, float]:
    return {key: least for key, least, values in _compared(evidence) if not values or None in values.values()}


def _asked(evidence: Evidence) -> dict[str, float]:
    return evidence.settings.expect.model_dump(exclude_none=True)


def _recorded(evidence: Evidence) -> dict[str, float]:
    failure = evidence.snapshot.journal.failures.get(CAUSE)
    return dict(failure.expect) if failure else {}


def _compared(evidence: Evidence) -> Iterator[tuple[str, float, Values]]:
    for key, expected in (_recorded(evidence) | _asked(evidence)).items():
        if key != "gpus" or not evidence.settings.gpu_count:  # hardware.py holds a node to that
            yield key, expected, _values(evidence, key, expected)


def _values(evidence: Evidence, key: str, expected: float) -> Values:
    snapshot, result = evidence.snapshot, evidence.measured
    gpus = {snapshot.name_of(gpu): gpu for gpu in evidence.gpus}
    match key:
        case "gpus":
            return {"": len(snapshot.gpus(evidence.settings.gpu_ids))}
        case "nvlinks":
            return {where: snapshot.nvlinks_of(gpu) for where, gpu in gpus.items()}
        case "link_width" | "link_generation":
            return {where: _link(evidence, gpu, key, expected) for where, gpu in gpus.items()}
        case "rdma_ports":
            return (
                {"": sum(len(each.active_ports) for each in snapshot.rdma.devices)} if snapshot.rdma else {}
            )
        case "copy_gb_per_s":
            return {f"GPU {p.source} to GPU {p.destination}": p.gb_per_s for p in result.pairs}
        case _:
            return {"": result.collective_gb_per_s}


def _link(evidence: Evidence, gpu: PciDevice, key: str, expected: float) -> int | None:
    """Give the worst link above a GPU. An idle GPU slows its own, which leaves open what that can do."""
    tree = evidence.snapshot.tree
    if gpu.link is None:
        return None
    uplinks = [(b.link.speed, b.link.width) for b in tree.above(gpu) if b.port == "upstream" and b.link]

    def with_own(*link: float) -> int:
        speed, width = map(min, zip(link, *uplinks, strict=True))
        return int(width) if key == "link_width" else GENERATIONS.get(speed, 0)

    for tested in evidence.measured.gpus:
        if tested.address == gpu.address and tested.link_speed and tested.link_width:
            return with_own(tested.link_speed, tested.link_width)
    now, best = with_own(gpu.link.speed, gpu.link.width), with_own(*tree.best_link(gpu))
    if now >= expected or gpu.link.speed >= tree.best_link(gpu)[0]:
        return now
    return best if best < expected else None
