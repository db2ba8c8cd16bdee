"""drivers.toml: combinations of GPUs and software that are known to fail."""

import functools
import re
from pathlib import Path

from remediate.diagnosis.knowledge import Entry, Sources, Text, parse


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:3]))


class Releases(Entry):
    since: Text = "0"
    below: Text
    sources: Sources

    def covers(self, version: str) -> bool:
        return release(self.since) <= release(version) < release(self.below)


class FalseP2p(Releases):
    gpus: Text  # part of their name
    use: Text  # a value for p2p_driver


class OldNccl(Releases):
    compute_capability: int
    effect: Text


class KnownBad(Entry):
    false_p2p: tuple[FalseP2p, ...]
    old_nccl: tuple[OldNccl, ...]


@functools.cache
def known_bad() -> KnownBad:
    path = Path(__file__).with_name("drivers.toml")
    return parse(path, path.read_text("utf-8"), KnownBad)
