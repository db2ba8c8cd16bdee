"""The causes and signatures of the TOML files beside this one. docs/architecture.md describes their keys."""

import functools
import re
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from remediate.diagnosis import gpu_errors, knowledge
from remediate.model import Record
from remediate.model.advice import Advice, from_markup
from remediate.util.toml import tables_of

FOLDER = Path(__file__).parent
WORDING = tables_of(FOLDER / "wording.toml")
PEER_TO_PEER = "peer-to-peer"  # in a signature: every cause that breaks the path between GPUs
DEVICE = "{device}"
_ADDRESS = r"(?:[0-9A-Fa-f]{4,8}:)?(?P<device>(?:0x)?[0-9A-Fa-f]{2}:(?:0x)?[0-9A-Fa-f]{2})\b"
FORMATS = {
    **tables_of(__file__),
    "{damage xid}": gpu_errors.DAMAGE_XID,
    "{stopped xid}": gpu_errors.STOPPED_XID,
    "{suspect xid}": gpu_errors.SUSPECT_XID,
    "{nvlink xid}": gpu_errors.NVLINK_XID,
    "{fatal nvlink xid}": gpu_errors.FATAL_NVLINK_XID,
    "{fatal sxid}": gpu_errors.FATAL_SXID,
}
_SPACE_OUTSIDE_A_CLASS = re.compile(r"(\\.|\[(?:\\.|[^\]\\])*\])| ")
Blames = Literal["node", "setup", "job", "nothing"]


class Conditional(knowledge.Entry):
    """What holds only beside some signatures, or only without them."""

    needs: tuple[str, ...] = ()
    without: tuple[str, ...] = ()

    def holds(self, seen: Set[str]) -> bool:
        return seen >= {*self.needs} and seen.isdisjoint(self.without)


class Step(Conditional):
    say: str


Steps = str | tuple[str | Step, ...]


def advice(steps: Steps, seen: Set[str]) -> Advice:
    """Return the steps that fit the signatures seen."""
    fitting = [steps] if isinstance(steps, str) else [s for s in steps if isinstance(s, str) or s.holds(seen)]
    return from_markup(" ".join(step if isinstance(step, str) else step.say for step in fitting))


class CauseEntry(knowledge.Entry):
    blames: Blames
    title: str
    next_step: Steps
    among_peer_faults: int | None = None  # added to a signature's weight for PEER_TO_PEER


class Signature(Conditional):
    """Something that a log may show, and the causes that it speaks for or against."""

    id: str
    patterns: tuple[str, ...] = ()  # none where code reads it from numbers, ranks or a running job
    says: str
    sources: tuple[str, ...] = Field(min_length=1)
    examples: tuple[str, ...] = ()
    points_to: dict[str, int] = {}
    shifts: dict[str, int] = {}
    harmless: bool = False
    follows: bool = False  # it wraps another error, or comes of one
    recorded: bool = False  # by the ranks, and perhaps in an earlier run
    next_step: Steps = ()
    blames: Blames | None = None  # in place of its first cause's
    check: str = "all_reduce"
    until: str | None = None
    last_lines: int | None = None
    names_gpus: Literal["some", "all"] | None = None
    if_device_unknown: dict[str, int] = {}


class ErrorClass(Signature):
    """The errors of one component, or with one errno, whatever their words."""

    component: str = ""
    errno: str = ""
    is_timeout: bool = False  # what is raised after it is of the teardown


class Catalogue(Record):
    """Every cause, and every signature and class of errors that points to one."""

    causes: dict[str, CauseEntry]
    signatures: Sequence[Signature]
    error_classes: Sequence[ErrorClass]  # the first that covers an error is its class

    @property
    def peer_faults(self) -> dict[str, int]:
        offsets = {name: cause.among_peer_faults for name, cause in self.causes.items()}
        return {name: offset for name, offset in offsets.items() if offset is not None}

    def spelled_out(self, weights: Mapping[str, int], ranked: bool) -> dict[str, int]:
        """Return the weights with each peer fault in place of their common name, `ranked` or all alike."""
        offsets = self.peer_faults if PEER_TO_PEER in weights else {}
        peers = {name: weights[PEER_TO_PEER] + (offset if ranked else 0) for name, offset in offsets.items()}
        return {cause: weight for cause, weight in {**peers, **weights}.items() if cause != PEER_TO_PEER}


def expression(pattern: str) -> bytes:
    """Make a pattern's regular expression. A space matches any white space, as messages get wrapped."""
    for name, forms in FORMATS.items():
        pattern = pattern.replace(name, forms)
    spaced = _SPACE_OUTSIDE_A_CLASS.sub(lambda match: match[1] or r"\s+", pattern)
    return spaced.replace(DEVICE, _ADDRESS).encode()


@functools.cache
def compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(expression(pattern), re.I)


@functools.lru_cache(1024)
def class_of(message: str) -> ErrorClass:
    classes, text = load().error_classes, message.encode()
    return next(k for k in classes if compiled(k.component).search(text) and compiled(k.errno).search(text))


@functools.cache
def load() -> Catalogue:
    def entries(pattern: str) -> list[Any]:
        files = sorted(FOLDER.glob(pattern))
        return [{"id": name, **entry} for file in files for name, entry in tables_of(file).items()]

    signatures, classes = entries("signatures/*.toml"), entries("error_classes.toml")
    return Catalogue(causes=tables_of(FOLDER / "causes.toml"), signatures=signatures, error_classes=classes)
