"""Work out a driver swap, changing nothing: ask the package manager what it would do.

remediate/packages/swap_plan.py describes the result.
"""

from __future__ import annotations

import itertools
from typing import Any, Sequence

from ..errors import AgentError
from ..protocol import SwapRequest
from ..system import System
from . import naming
from .change import manager_for
from .choice import Choice, choose, first_driver, of_one_origin, releases, with_pinning
from .manager import Manager, Origins, Transaction, Unresolvable, without
from .naming import Package, numbers, role

LOCK_PLUGIN = "python3-dnf-plugin-versionlock"
RELEASES_TRIED = 4


def plan_swap(system: System, request: SwapRequest) -> dict[str, Any]:
    try:
        with manager_for(system, request["manager"]) as manager:
            return _plan_swap(manager, request)
    except AgentError as error:
        return {"error": str(error)}


def _plan_swap(manager: Manager, request: SwapRequest) -> dict[str, Any]:
    declared, lock_plugin = request["declared"], request["lock_plugin"]
    installed = manager.installed()
    unfinished = [package.key for package in installed if package.broken]
    if unfinished:
        return {"unfinished": unfinished}
    manager.refresh()
    everything = manager.offers([LOCK_PLUGIN])
    leads_to, parts = manager.transitional(list(everything)), naming.components(installed)
    real = {offer: origins for offer, origins in everything.items() if offer not in leads_to}
    supplies = of_one_origin(real, manager.origins(parts, everything))
    offers = [offer for supply in supplies for offer in supply]
    current, flavours = naming.driver_release(installed), naming.flavours(parts)
    on_offer = releases(offers, flavours)
    reply: dict[str, Any] = {"releases": on_offer, "warning": manager.warning}
    if declared is None and not lock_plugin:
        return reply
    plugin = _lock_plugin(list(real), installed) if lock_plugin else []
    if lock_plugin and not plugin:
        return {**reply, "no_lock_plugin": True}
    if declared is None:
        return {**reply, **_describe(manager, manager.simulate(plugin, [], []), plugin)}
    # Within a declared branch, mending the installed version is the smaller change.
    candidates = [r for r in dict.fromkeys([current, *on_offer]) if r and naming.satisfies(r, declared)]
    for release, supply in itertools.product(candidates[:RELEASES_TRIED], supplies):
        try:
            if current:
                chosen = choose(installed, supply, release, request["kernels"])
            else:
                chosen = first_driver(supply, release, request["open_modules"], request["nvswitch"])
            chosen = with_pinning(chosen, installed, supply, release)
            with_plugin = chosen._replace(wanted=chosen.wanted + plugin)
            transaction = _resolve(manager, with_plugin, installed, release)
            _refuse_foreign(transaction, set(real) - set(supply))
        except Unresolvable as error:
            reply.setdefault("unresolvable", f"{release}: {error}")
            continue
        return {**reply, "release": release, **_describe(manager, transaction, chosen.wanted + plugin)}
    if not candidates:
        reason = _why_not_offered(declared, offers, leads_to, flavours)
        reply["unresolvable"] = reason or _who_else_offers(declared, real)
    return reply


def _why_not_offered(
    declared: str, offers: Sequence[Package], leads_to: dict[Package, str], flavours: set[naming.Flavour]
) -> str | None:
    for package, successor in leads_to.items():
        if naming.satisfies(package.release, declared) and naming.flavours([package]) & flavours:
            return f"{package.name} is only a transitional package, which installs {successor}"
    if any(naming.satisfies(release, declared) for release in releases(offers)):
        kinds = " or ".join(sorted(map(str, flavours)))
        return f"it is not offered with the {kinds} module that this node has"
    return None


def _who_else_offers(declared: str, offers: Origins) -> str | None:
    matching = [offer for offer in offers if naming.satisfies(offer.release, declared)]
    others = sorted({origin for offer in matching if releases([offer]) for origin in offers[offer]})
    reason = f"only {' and '.join(others)} has it, and the installed driver is not from there"
    return reason if others else None


def _refuse_foreign(transaction: Transaction, foreign: set[Package]) -> None:
    """A dependency with alternatives can be met from another origin."""
    barred = {(offer.name, offer.version) for offer in foreign}
    for part in naming.components(transaction.add):
        if (part.name, part.version) in barred and not naming.ACCESSORIES.match(part.name):
            raise Unresolvable(f"{part.name} {part.version} would come from another origin than the rest")


def _lock_plugin(offers: Sequence[Package], installed: Sequence[Package]) -> list[Package]:
    """Choose the version of the lock plugin that goes with the installed plugins, or else the newest."""
    siblings = {package.version for package in installed if package.name == "python3-dnf-plugins-core"}
    plugins = [offer for offer in offers if offer.name == LOCK_PLUGIN]
    plugins.sort(key=lambda plugin: (plugin.version in siblings, numbers(plugin.version)))
    return plugins[-1:]


def _resolve(manager: Manager, chosen: Choice, installed: Sequence[Package], release: str) -> Transaction:
    if not chosen.wanted:
        raise Unresolvable("none of the installed packages has a counterpart at this version")
    transaction = manager.simulate(*chosen)
    # A dependency that asks for "this version or later" gets the latest, unless it is named.
    astray = {package.key for package in transaction.add if package.release not in (None, release)}
    named = without([pin for pin in chosen.pins if pin.key in astray], chosen.wanted)
    if named:
        transaction = manager.simulate(chosen.wanted + named, chosen.drop, chosen.pins)
    after = naming.components([*without(installed, transaction.remove), *transaction.add])
    strays = naming.out_of_step(after)
    if strays:
        raise Unresolvable(f"{strays[0].name} would be left at {strays[0].release}")
    had, has = naming.flavours(naming.components(installed)), naming.flavours(after)
    if naming.driver_release(after) != release or (had and not has):
        raise Unresolvable("no package of the kernel module matches the installed ones")
    if had and has - had:
        other = min(has - had)
        raise Unresolvable(f"it would bring the {other} module, which is not the kind that this node has")
    return transaction


def _describe(manager: Manager, transaction: Transaction, wanted: Sequence[Package]) -> dict[str, Any]:
    offered = {(p.name, p.version) for p in manager.offers([package.name for package in transaction.remove])}
    withdrawn = [package for package in transaction.remove if (package.name, package.version) not in offered]
    lost = [each for each in withdrawn if not manager.copy_on_disk(each) and not manager.can_repack()]
    return {**transaction._asdict(), "manual": _manual(manager, transaction, wanted), "unobtainable": lost}


def _manual(manager: Manager, transaction: Transaction, wanted: Sequence[Package]) -> list[str]:
    """The added packages that `autoremove` must spare: each has the mark of the one that it replaces."""
    automatic = manager.automatic(transaction.remove)
    marks = {role(old.key) for old in transaction.remove if old.key not in automatic}
    replaced = {role(old.key) for old in transaction.remove}
    # Where a package that someone chose has no successor, nothing else may be left to need the rest.
    orphaned = bool(marks - {role(package.key) for package in transaction.add})
    asked_for = {package.key for package in wanted}
    return [
        package.key
        for package in transaction.add
        if role(package.key) in marks
        or (package.key in asked_for and (orphaned or role(package.key) not in replaced))
    ]
