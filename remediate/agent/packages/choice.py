"""For each installed part of the driver, the package that takes its place at another version. Pure."""

from __future__ import annotations

import re
from collections import Counter
from typing import Collection, NamedTuple, Sequence

from . import naming
from .manager import Origins, Unresolvable, without
from .naming import FOREIGN, PREBUILT, Package, branch_in, numbers, role

# What to install where there is no driver yet, by role.
OPEN_DRIVERS = ("nvidia-driver-open", "nvidia-open")
CLOSED_DRIVERS = ("cuda-drivers", "nvidia-driver")
FABRIC_PARTS = ("nvidia-fabricmanager", "libnvidia-nscq")
# The driver is not whole without these, so one that has no successor is not simply dropped.
ESSENTIAL = re.compile(r"(nvidia-fabricmanager|libnvidia-nscq|nvidia-imex|libnvsdm|nvlink5)$")


class Choice(NamedTuple):
    wanted: list[Package]
    drop: list[Package]
    pins: list[Package]  # one version of all else that belongs to the release


def releases(offers: Sequence[Package], flavours: Collection[naming.Flavour] = ()) -> list[str]:
    """List the releases that have a kernel module on offer, in one of `flavours` if given. Newest first."""
    modules = [offer for offer in offers if naming.in_family(offer.name) and _has_module(offer)]
    found = {each.release for each in modules if not flavours or naming.flavours([each]) & set(flavours)}
    return sorted(filter(None, found), key=numbers, reverse=True)


def of_one_origin(offers: Origins, parts: Origins) -> list[list[Package]]:
    """List the offers of each origin that may supply a swap: the installed module's, or else any.

    Canonical and NVIDIA split the same release differently, so their packages do not add up to a driver.
    """
    everyone = set().union(*(offers[offer] for offer in offers if _has_module(offer)))
    own = set().union(*(parts[part] for part in parts if _has_module(part))) & everyone
    # Fabric Manager stands alone, and distributions lack some of its versions.
    fabric = {role(part.name): parts[part] for part in parts if naming.FABRIC.match(part.name)}
    return [
        [
            offer
            for offer, origins in offers.items()
            if not origins or origin in origins or origins & fabric.get(role(offer.name), set())
        ]
        for origin in sorted(own or everyone)
    ] or [list(offers)]


def choose(
    installed: Sequence[Package], offers: Sequence[Package], release: str, kernels: Sequence[str]
) -> Choice:
    parts, strays = naming.components(installed), naming.out_of_step(installed)
    current, pins = naming.driver_release(parts), _pins(offers, release)
    if current == release:
        parts = strays
    wanted, replaced = {}, []
    for part in parts:
        successor = _successor(part, pins, release) if _is_needed(part, kernels) else None
        if successor:
            wanted[successor.key] = successor
        elif ESSENTIAL.match(role(part.name)) or (part in strays and current == release):
            raise Unresolvable(f"no repository offers {part.name} at version {release}")
        in_use = part.release == current or part in strays or PREBUILT.match(part.name)
        if in_use and (successor or not naming.ACCESSORIES.match(part.name)):
            replaced.append(part)
    return Choice(list(wanted.values()), without(replaced, list(wanted.values())), pins)


def first_driver(offers: Sequence[Package], release: str, open_modules: bool, nvswitch: bool) -> Choice:
    pins = _pins(offers, release)
    # NVIDIA's default since 560, and the only kind that drives the newest GPUs.
    prefers_open = open_modules and numbers(release)[0] >= 560
    last_resort = OPEN_DRIVERS if open_modules else ()
    roles = (*OPEN_DRIVERS, *CLOSED_DRIVERS) if prefers_open else (*CLOSED_DRIVERS, *last_resort)
    wanted = []
    for alternatives in (roles, *([part] for part in FABRIC_PARTS if nvswitch)):
        found = (_successor(Package(name, ""), pins, release) for name in alternatives)
        package = next(filter(None, found), None)
        if package is None:
            raise Unresolvable(f"no repository offers {' or '.join(alternatives)} at version {release}")
        wanted.append(package)
    return Choice(wanted, [], pins)


def with_pinning(
    chosen: Choice, installed: Sequence[Package], offers: Sequence[Package], release: str
) -> Choice:
    """Replace NVIDIA's pinning package for another release: by one of its kind, branch or version, if any."""
    stale = [each for each in installed if naming.PINNING.match(each.name) and not _pins_to(each, release)]
    if not stale:
        return chosen
    fitting = [offer for offer in offers if _pins_to(offer, release)]
    fitting.sort(key=lambda offer: (("." in offer.name) == ("." in stale[0].name), numbers(offer.version)))
    return chosen._replace(wanted=chosen.wanted + fitting[-1:], drop=chosen.drop + stale)


def _pins_to(package: Package, release: str) -> bool:
    match = naming.PINNING.match(package.name)
    return match is not None and naming.satisfies(release, match.group(1))


def _has_module(package: Package) -> bool:
    return bool(naming.MODULES.match(package.name)) or role(package.name) in CLOSED_DRIVERS


def _pins(offers: Sequence[Package], release: str) -> list[Package]:
    """Choose a release's packages. Where it was built twice, the build with more parts supplies all."""
    branch = release.partition(".")[0]
    family = [offer for offer in offers if naming.in_family(offer.name)]
    matching = {offer for offer in family if offer.release == release}
    matching |= {offer for offer in family if PREBUILT.match(offer.name) and branch_in(offer.name) == branch}
    names = Counter(offer.version for offer in matching if offer.release)
    ranked = sorted(matching, key=lambda offer: (names[offer.version], numbers(offer.version), offer))
    return list({offer.key: offer for offer in ranked}.values())


def _is_needed(part: Package, kernels: Sequence[str]) -> bool:
    """Whether to replace this package. Modules for a kernel that will not boot are left out."""
    abi = re.search(r"-(\d+\.\d+\.\d+-\d+)(?!\d)", role(part.name))
    return not abi or any(re.match(re.escape(abi.group(1)) + r"(?!\d)", kernel) for kernel in kernels)


def _successor(part: Package, pins: Sequence[Package], release: str) -> Package | None:
    branch = release.partition(".")[0]
    same_role = [
        pin
        for pin in pins
        # A name of another branch is a transitional package. apt's offers do not tell architectures.
        if role(pin.name) == role(part.name)
        and branch_in(pin.name) in (None, branch)
        and (not pin.arch or (pin.arch in FOREIGN) == (part.arch in FOREIGN))
    ]

    def likeness(pin: Package) -> tuple[bool, bool, str]:
        return ("-server" in pin.name) == ("-server" in part.name), pin.name == part.name, pin.name

    best = max(same_role, key=likeness, default=None)
    return best and best._replace(arch=best.arch or part.arch)
