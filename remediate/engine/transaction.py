"""One node's repair: try a candidate, measure, and keep it or try the next. What fails is undone."""

from collections.abc import Sequence

from remediate.diagnosis import diagnose
from remediate.diagnosis.readbacks import unmet
from remediate.engine import trial_boot
from remediate.engine.agent_client import NodeError, StayedAway, Unreachable
from remediate.engine.reconcile import Arrival, Broken
from remediate.engine.rollout import Skipped
from remediate.engine.session import Visit
from remediate.fixes.base import Change
from remediate.model.findings import Finding, Refused
from remediate.model.readback import GroupsSplit
from remediate.model.verification import Verification
from remediate.planning import verify_policy
from remediate.planning.progress import Candidate, Progress
from remediate.planning.search import Attempt, Move, Search

RECONNECTIONS = 3


class Transaction:
    def __init__(self, visit: Visit, progress: Progress) -> None:
        self.visit = visit
        self.state = Arrival(visit, progress)

    @property
    def progress(self) -> Progress:
        return self.state.progress

    def begin(self) -> None:
        self._follow(self._search(self.progress.attempts), self.progress.attempts)

    def abandon(self) -> None:
        self.state.save(
            giving_up=True,
            conclusive=False,
            stale_boot=None if self._in_first_boot else self.progress.stale_boot,
        )

    def run(self) -> bool | None:
        """True if changes were kept, False if all was undone, None if the node waits for a reboot."""
        losses = 0
        while True:
            try:
                return self._run()
            except Unreachable as error:
                losses += 1
                if losses > RECONNECTIONS or isinstance(error, StayedAway):
                    raise
                self.visit.say(f"{error}; waiting for the node")
                self.visit.wait_for_node()
                self.state.watching = True
                stored = self.visit.snapshot.journal.progress
                if stored is None:  # only the last reply was lost
                    self._report_end()
                    return not self.progress.giving_up
                self.state.progress = Progress.model_validate(stored)

    def _run(self) -> bool | None:
        while not self.progress.giving_up:
            try:
                if not self.state.arrive():
                    return None
                attempts = (*self.progress.attempts, self._judge())
                move = self._search(attempts)
                if move.action == "keep":
                    self._keep(attempts)
                    return True
            except (Broken, Refused, NodeError) as error:
                if isinstance(error, NodeError) and error.cause != "failed":
                    raise
                attempts = (*self.progress.attempts, self._failed(error))
                # A full disk or a failing tool is no reason to try a costlier fix.
                move = self._search(attempts) if isinstance(error, Broken) else Move("give up")
            self._follow(move, attempts)
        if not self.state.arrive():
            return None
        self._give_up()
        return False

    def _search(self, attempts: Sequence[Attempt]) -> Move:
        progress = self.progress
        if not progress.rungs and attempts:  # declared changes alone have one chance
            return Move("keep" if attempts[-1].verdict == "pass" else "give up")
        search = Search(progress.rungs, attempts, progress.rule_out_reboot)
        return search.next_move(None if progress.proven is None else frozenset(progress.proven))

    def _follow(self, move: Move, attempts: Sequence[Attempt]) -> None:
        wedged = self.visit.verification is not None and self.visit.verification.wedged
        reboot = move.action == "try" and (move.fresh_boot or wedged)
        self.visit.tried = list(attempts)
        self.state.watching = False
        self.state.save(
            attempts=tuple(attempts),
            candidate=Candidate(
                fixes=tuple(rung.fix for rung in self.progress.rungs if rung.fix in move.fixes)
            ),
            giving_up=move.action == "give up",
            stale_boot=self.visit.snapshot.boot_id if reboot else self.progress.stale_boot,
        )
        if reboot and not move.fixes:
            self.visit.say("a reboot alone may cure this, so that comes before any costly fix")

    @property
    def _in_first_boot(self) -> bool:
        return self.visit.snapshot.boot_id == self.progress.first_boot

    def _failed(self, error: Exception) -> Attempt:
        self.visit.say(f"failed: {error}")
        # A full disk or a failing tool can be mended without a reboot, so it does not bar the next run.
        if not (isinstance(error, Broken) and error.conclusive):
            self.state.progress = self.progress.model_copy(update={"conclusive": False})
        if isinstance(error, Refused):
            self.visit.note(error.finding)
        return Attempt(fixes=self.progress.candidate.fixes, verdict="broken", detail=str(error))

    def _judge(self) -> Attempt:
        visit, progress = self.visit, self.progress
        readbacks = [readback for change in progress.wanted for readback in change.readbacks]
        may_split = any(isinstance(readback, GroupsSplit) for readback in readbacks)
        snapshot = visit.snapshot
        loss = progress.reference.loss(snapshot, visit.settings.gpu_ids, may_split)
        for problem in (
            loss,
            *self.state.arguments.unmet(snapshot.booted),
            *(unmet(r, snapshot) for r in readbacks),
        ):
            if problem:
                raise Broken(problem)
        for change in progress.wanted:
            if change.options:
                self._apply_fastest_option(change)
        result = self._measure()
        regression = verify_policy.regression(progress.before, result)
        if regression:
            raise Broken(regression)
        return Attempt(
            fixes=progress.candidate.fixes,
            verdict="pass" if self._good_enough(result) else result.result,
            fresh_boot=not self._in_first_boot,
            only_nccl_fails=result.only_nccl_fails,
            detail=result.summary,
        )

    def _measure(self, env: dict[str, str] | None = None) -> Verification:
        result = self.visit.measured() if env is None else self.visit.verify(env)
        if result.cause == "busy" and self.progress.before.cause != "busy":
            # That says nothing about the candidate, which stays as it is for the next run.
            raise Skipped(
                Finding(cause="busy", evidence=result.summary, next_step=result.next_step, severity="warning")
            )
        return result

    def _good_enough(self, result: Verification) -> bool:
        progress = self.progress
        if result.result == "pass":
            return True
        if progress.candidate.fixes or not progress.declared:
            return False
        if result.result == "unverified":
            return progress.before.result == "unverified"
        # A hold or a debugging profile is not meant to cure anything, and need only do no harm.
        needs_boot = any(change.needs_boot for change in progress.declared)
        only_revealed = progress.before.result == "unverified"  # as when torch has just been installed
        return not needs_boot and (only_revealed or result.checks_failed <= progress.before.checks_failed)

    def _apply_fastest_option(self, change: Change) -> None:
        if any(entry.fix == change.fix for entry in self.state.provisional):
            return
        speeds = {}
        for option in change.options:
            self.visit.say(f"trying {option.name}")
            result = self._measure(option.env)
            if result.result == "pass":
                speeds[option.name] = result.collective_gb_per_s or 0.0
        if not speeds:
            return  # the measurement that follows records the failure
        # Within the noise of a measurement, the earlier option gives up less.
        best = next(o for o in change.options if speeds.get(o.name, -1) >= 0.95 * max(speeds.values()))
        self.state.apply(
            change.model_copy(update={"steps": best.steps, "summary": f"{change.summary}: {best.name}"})
        )

    def _keep(self, attempts: Sequence[Attempt]) -> None:
        visit, state = self.visit, self.state
        for entry in state.provisional:
            if entry.trial:
                visit.undo(entry)
        if state.trial_id:
            trial_boot.make_permanent(
                visit, self.progress.run, state.arguments_fix, self.progress.wanted, booted=True
            )
        difference = state.arguments and trial_boot.difference_from_trial(visit)
        if difference:
            raise Refused(
                "boot-settings", difference, "Find what else sets the arguments, and run this again."
            )
        visit.tried = list(attempts)
        visit.record(keep=[entry.id for entry in state.provisional], progress=None, exhausted=None)
        self._report_end()

    def _give_up(self) -> None:
        self.visit.tried = list(self.progress.attempts)
        self.visit.measured()
        exhausted = {
            "boot_id": self.visit.snapshot.boot_id,
            "key": self.progress.retry_key,
            "attempts": [attempt.model_dump() for attempt in self.progress.attempts],
        }
        self.visit.record(progress=None, exhausted=exhausted if self.progress.conclusive else None)
        self._report_end()

    def _report_end(self) -> None:
        visit, progress = self.visit, self.progress
        if progress.giving_up:
            if progress.attempts:
                visit.stop("rolled-back", nothing_helped(progress.attempts, progress.declared))
                visit.note(*progress.refusals)
            return
        kept = visit.snapshot.journal.in_state("kept")
        visit.changes += [entry for entry in kept if entry.run == progress.run and entry not in visit.changes]
        workarounds = [rung for rung in progress.wanted if rung.cost == "bandwidth"]
        visit.outcome = "workaround" if workarounds or visit.outcome == "workaround" else "repaired"
        result = visit.measured()
        if workarounds:
            visit.note(_price(workarounds, result), *progress.refusals)
        if result.result == "pass" and progress.before.result != "pass":
            # A workaround leaves the cause, and so the advice on it.
            settled = {"cured": True} | ({} if workarounds else {"next_step": "Nothing more is needed."})
            visit.note(*(finding.model_copy(update=settled) for finding in self._cured(result)))

    def _cured(self, result: Verification) -> list[Finding]:
        progress = self.progress
        if not progress.wanted:
            evidence = f"a reboot alone cured this, so it may return: {progress.before.summary}"
            return [Finding(cause="cleared-by-reboot", evidence=evidence)]
        cured = [change.cures for change in progress.wanted if change.cures]
        accounted = {
            finding.cause for finding in (*cured, *diagnose(self.visit.snapshot, self.visit.settings, result))
        }
        gone = [
            f for f in progress.findings if f.severity == "fault" and f.cause not in accounted | {"unknown"}
        ]
        return cured + gone


def nothing_helped(attempts: Sequence[Attempt], declared: Sequence[Change]) -> Finding:
    names = [change.fix for change in declared]
    tried = [
        (" + ".join([*names, *attempt.fixes]) or "a plain reboot")
        + f" ({attempt.detail})" * (attempt.verdict != "fail")
        for attempt in attempts
        if names or attempt.fixes or attempt.fresh_boot
    ]
    return Finding(
        cause="nothing-helped",
        evidence=f"tried and undone: {'; '.join(tried)}",
        next_step="See the other findings. To try the same again before its next reboot, set p2p_retry=true.",
        severity="warning",
    )


def _price(workarounds: Sequence[Change], result: Verification) -> Finding:
    figures = []
    speeds = [pair.gb_per_s for pair in result.pairs if pair.gb_per_s]
    links = [pair.link_gb_per_s for pair in result.pairs if pair.link_gb_per_s]
    if speeds:
        figures.append(f"copies run at {min(speeds):.1f} GB/s")
    if result.collective_gb_per_s:
        figures.append(f"all_reduce runs at {result.collective_gb_per_s:.1f} GB/s")
    if figures and links:
        figures.append(f"the links allow {min(links):.1f} GB/s")
    summaries = ", ".join(change.summary for change in workarounds)
    advice = [change.cures.next_step for change in workarounds if change.cures]
    return Finding(
        cause="workaround",
        evidence=f"{summaries}; {', '.join(figures) or 'bandwidth was not measured'}",
        next_step=" ".join([*advice, "Once the cause is mended, deploy/rollback.py ends the workaround."]),
        severity="warning",
    )
