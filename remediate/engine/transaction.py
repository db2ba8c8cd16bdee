"""One node's repair: try a candidate, measure, and keep it or try the next. What fails is undone."""

from collections.abc import Sequence

from remediate.diagnosis import diagnose
from remediate.diagnosis.readbacks import unmet
from remediate.engine import trial_boot
from remediate.engine.agent_client import NodeError, RebootTimeout, Unreachable
from remediate.engine.reconcile import CandidateFailed, Reconciler
from remediate.engine.rollout import Skipped
from remediate.engine.session import NodeSession
from remediate.fixes.base import Change
from remediate.model.findings import Finding, Refused
from remediate.model.readback import GroupsSplit
from remediate.model.verification import Verification
from remediate.planning import verify_policy
from remediate.planning.progress import Candidate, Progress
from remediate.planning.search import Attempt, Move, Search

RECONNECTIONS = 3


class Transaction:
    def __init__(self, session: NodeSession, progress: Progress) -> None:
        self.session = session
        self.state = Reconciler(session, progress)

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
                if losses > RECONNECTIONS or isinstance(error, RebootTimeout):
                    raise
                self.session.log(f"{error}; waiting for the node")
                self.session.wait_for_node()
                self.state.watching = True
                stored = self.session.snapshot.journal.progress
                if stored is None:  # only the last reply was lost
                    self._report_end()
                    return not self.progress.giving_up
                self.state.progress = Progress.model_validate(stored)

    def _run(self) -> bool | None:
        while not self.progress.giving_up:
            try:
                if not self.state.reconcile():
                    return None
                attempts = (*self.progress.attempts, self._judge())
                move = self._search(attempts)
                if move.action == "keep":
                    self._keep(attempts)
                    return True
            except (CandidateFailed, Refused, NodeError) as error:
                if isinstance(error, NodeError) and error.cause != "failed":
                    raise
                attempts = (*self.progress.attempts, self._failed(error))
                # A full disk or a failing tool is no reason to try a costlier fix.
                move = self._search(attempts) if isinstance(error, CandidateFailed) else Move("give up")
            self._follow(move, attempts)
        if not self.state.reconcile():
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
        wedged = self.session.verification is not None and self.session.verification.wedged
        reboot = move.action == "try" and (move.fresh_boot or wedged)
        self.session.tried = list(attempts)
        self.state.watching = False
        self.state.save(
            attempts=tuple(attempts),
            candidate=Candidate(
                fixes=tuple(rung.fix for rung in self.progress.rungs if rung.fix in move.fixes)
            ),
            giving_up=move.action == "give up",
            stale_boot=self.session.snapshot.boot_id if reboot else self.progress.stale_boot,
        )
        if reboot and not move.fixes:
            self.session.log("a reboot alone may cure this, so that comes before any costly fix")

    @property
    def _in_first_boot(self) -> bool:
        return self.session.snapshot.boot_id == self.progress.first_boot

    def _failed(self, error: Exception) -> Attempt:
        self.session.log(f"failed: {error}")
        # A full disk or a failing tool can be mended without a reboot, so it does not bar the next run.
        if not (isinstance(error, CandidateFailed) and error.conclusive):
            self.state.progress = self.progress.model_copy(update={"conclusive": False})
        if isinstance(error, Refused):
            self.session.add_finding(error.finding)
        return Attempt(fixes=self.progress.candidate.fixes, verdict="broken", detail=str(error))

    def _judge(self) -> Attempt:
        session, progress = self.session, self.progress
        readbacks = [readback for change in progress.wanted for readback in change.readbacks]
        may_split = any(isinstance(readback, GroupsSplit) for readback in readbacks)
        snapshot = session.snapshot
        loss = progress.reference.loss(snapshot, session.settings.gpu_ids, may_split)
        for problem in (
            loss,
            *self.state.arguments.unmet(snapshot.booted),
            *(unmet(r, snapshot) for r in readbacks),
        ):
            if problem:
                raise CandidateFailed(problem)
        for change in progress.wanted:
            if change.options:
                self._apply_fastest_option(change)
        result = self._measure()
        regression = verify_policy.regression(progress.before, result)
        if regression:
            raise CandidateFailed(regression)
        return Attempt(
            fixes=progress.candidate.fixes,
            verdict="pass" if self._good_enough(result) else result.result,
            fresh_boot=not self._in_first_boot,
            only_nccl_fails=result.only_nccl_fails,
            detail=result.summary,
        )

    def _measure(self, env: dict[str, str] | None = None) -> Verification:
        result = self.session.measured() if env is None else self.session.verify(env)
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
            self.session.log(f"trying {option.name}")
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
        session, state = self.session, self.state
        for entry in state.provisional:
            if entry.trial:
                session.undo(entry)
        if state.trial_id:
            trial_boot.make_permanent(
                session, self.progress.run, state.arguments_fix, self.progress.wanted, booted=True
            )
        difference = state.arguments and trial_boot.difference_from_trial(session)
        if difference:
            raise Refused(
                "boot-settings", difference, "Find what else sets the arguments, and run this again."
            )
        session.tried = list(attempts)
        session.record(keep=[entry.id for entry in state.provisional], progress=None, exhausted=None)
        self._report_end()

    def _give_up(self) -> None:
        self.session.tried = list(self.progress.attempts)
        self.session.measured()
        exhausted = {
            "boot_id": self.session.snapshot.boot_id,
            "key": self.progress.retry_key,
            "attempts": [attempt.model_dump() for attempt in self.progress.attempts],
        }
        self.session.record(progress=None, exhausted=exhausted if self.progress.conclusive else None)
        self._report_end()

    def _report_end(self) -> None:
        session, progress = self.session, self.progress
        if progress.giving_up:
            if progress.attempts:
                session.stop("rolled-back", nothing_helped(progress.attempts, progress.declared))
                session.add_finding(*progress.refusals)
            return
        kept = session.snapshot.journal.in_state("kept")
        session.changes += [
            entry for entry in kept if entry.run == progress.run and entry not in session.changes
        ]
        workarounds = [rung for rung in progress.wanted if rung.cost == "bandwidth"]
        session.outcome = "workaround" if workarounds or session.outcome == "workaround" else "repaired"
        result = session.measured()
        if workarounds:
            session.add_finding(_price(workarounds, result), *progress.refusals)
        if result.result == "pass" and progress.before.result != "pass":
            # A workaround leaves the cause, and so the advice on it.
            settled = {"cured": True} | ({} if workarounds else {"next_step": "Nothing more is needed."})
            session.add_finding(*(finding.model_copy(update=settled) for finding in self._cured(result)))

    def _cured(self, result: Verification) -> list[Finding]:
        progress = self.progress
        if not progress.wanted:
            evidence = f"a reboot alone cured this, so it may return: {progress.before.summary}"
            return [Finding(cause="cleared-by-reboot", evidence=evidence)]
        cured = [change.cures for change in progress.wanted if change.cures]
        accounted = {
            finding.cause
            for finding in (*cured, *diagnose(self.session.snapshot, self.session.settings, result))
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
