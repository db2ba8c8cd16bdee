"""The search for the least set of rungs, played against nodes whose faults are known."""

from hypothesis import given
from hypothesis import strategies as st

from remediate.fixes.base import Change
from remediate.model import Attempt
from remediate.planning.search import Move, Search

IOMMU = Change(fix="iommu", summary="")
SWITCH = Change(fix="switch", summary="", cost="isolation")
ROOT = Change(fix="root", summary="", cost="isolation", replaces=("switch",))
NCCL = Change(fix="nccl", summary="", cost="bandwidth", only_for_nccl=True)
P2P_OFF = Change(fix="off", summary="", cost="bandwidth")
LADDER = (IOMMU, SWITCH, ROOT, NCCL, P2P_OFF)
COSTLY = {rung.fix for rung in LADDER if rung.cost != "none"}


def passes(fixes, faults, fresh_boot):
    """Each fault is named for the rung that cures it. A reboot cures `stuck`, and nothing cures `card`."""
    cured = {*fixes, *(["switch"] if "root" in fixes else []), *(["stuck"] if fresh_boot else [])}
    return "card" not in faults and ("off" in fixes or faults <= cured)


def play(faults, rungs=LADDER, unbootable=(), proven=None):
    """Follow the search to its end. Returns the last move and all attempts."""
    attempts, fresh_boot, move = [], False, Move("try")
    while move.action == "try":
        assert len(attempts) < 40, "the search does not end"
        fresh_boot = fresh_boot or move.fresh_boot or bool(move.fixes - {"nccl"})
        verdict = "pass" if passes(move.fixes, faults, fresh_boot) else "fail"
        attempt = Attempt(
            fixes=tuple(sorted(move.fixes)),
            verdict="broken" if move.fixes & set(unbootable) else verdict,
            fresh_boot=fresh_boot,
            only_nccl_fails=verdict == "fail" and passes({*move.fixes, "nccl"}, faults, fresh_boot),
        )
        attempts.append(attempt)
        move = Search(rungs, attempts).next_move(proven)
    return move, attempts


def tried(attempts):
    return ["+".join(attempt.fixes) for attempt in attempts]


def test_the_first_rung_that_passes_is_kept():
    move, attempts = play({"iommu"})
    assert (move, tried(attempts)) == (Move("keep", frozenset({"iommu"})), ["", "iommu"])


def test_a_plain_reboot_comes_before_a_costly_rung():
    move, attempts = play({"stuck"}, rungs=(SWITCH, P2P_OFF))
    assert (move, tried(attempts)) == (Move("keep"), ["", ""])


def test_a_rung_that_replaces_another_is_not_stacked_on_it():
    assert play({"iommu", "root"})[0] == Move("keep", frozenset({"iommu", "root"}))


def test_a_profile_is_tried_only_where_only_nccl_fails():
    assert play({"nccl"})[0] == Move("keep", frozenset({"nccl"}))
    assert not any("nccl" in attempt.fixes for attempt in play({"card"})[1])


def test_what_a_sibling_needed_is_tried_first():
    needed = frozenset({"iommu", "switch"})
    move, attempts = play(set(needed), proven=needed)
    assert (move, tried(attempts)) == (Move("keep", needed), ["", "iommu+switch"])


def test_a_node_that_could_not_be_measured_starts_no_climb():
    assert Search(LADDER, [Attempt(fixes=(), verdict="unverified")]).next_move() == Move("give up")


FAULTS = st.sets(st.sampled_from(["iommu", "switch", "root", "nccl", "off", "stuck", "card"]), min_size=1)
RUNGS = st.sets(st.sampled_from(range(len(LADDER))), min_size=1).map(
    lambda at: [LADDER[n] for n in sorted(at)]
)
UNBOOTABLE = st.sets(st.sampled_from(["iommu", "switch", "root", "off"]), max_size=2)


@given(FAULTS, RUNGS, UNBOOTABLE)
def test_what_is_kept_is_what_passed_last(faults, rungs, unbootable):
    move, attempts = play(faults, rungs, unbootable)
    if move.action == "keep":
        assert (frozenset(attempts[-1].fixes), attempts[-1].verdict) == (move.fixes, "pass")
    else:
        assert not any(attempt.verdict == "pass" for attempt in attempts)


@given(FAULTS, RUNGS)
def test_no_costly_rung_is_kept_that_a_fresh_boot_can_do_without(faults, rungs):
    move, _ = play(faults, rungs)
    for fix in move.fixes & COSTLY:
        assert not passes(move.fixes - {fix}, faults, fresh_boot=True)


@given(FAULTS)
def test_p2p_is_given_up_only_where_nothing_less_will_do(faults):
    move, _ = play(faults)
    assert (move.action == "give up") == ("card" in faults)
    assert ("off" in move.fixes) == ("off" in faults and "card" not in faults)


@given(FAULTS, RUNGS, UNBOOTABLE)
def test_a_set_that_broke_or_failed_after_a_boot_is_not_tried_again(faults, rungs, unbootable):
    _, attempts = play(faults, rungs, unbootable)
    hopeless = [a.fixes for a in attempts if a.verdict == "broken" or (a.verdict == "fail" and a.fresh_boot)]
    assert len(hopeless) == len(set(hopeless))
