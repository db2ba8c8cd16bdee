"""One node in one run: what we know of it, the requests that change it, and what there is to report."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from remediate.boot.chains import chain_of, next_boot
from remediate.engine import run_identity
from remediate.engine.agent_client import AgentClient, NodeError, RebootTimeout, Unreachable
from remediate.engine.rollout import Rollout, Skipped
from remediate.model.findings import Finding, Refused
from remediate.model.settings import Settings
from remediate.model.snapshot import JournalEntry, JournalOverview, Snapshot
from remediate.model.steps import Step
from remediate.model.verification import Verification
from remediate.planning import reboot_policy, verify_policy
from remediate.planning.plan import PlannedChange
from remediate.planning.search import Attempt
from remediate.report.model import Outcome

LEASE_SECONDS = 300
CHANGE_SECONDS = 2 * 3600  # the agent bounds each step; keepalives notice a dead link sooner
FRESH_SECONDS = 10
POLL_SECONDS = 2.0
STARTUP_SECONDS = 120
NEXT_STEPS = {
    "unreachable": "Check its power, network and SSH settings, then run this again.",
    "no-root": "Log in as root, allow sudo without a password, or pass --same-sudo-password.",
    "no-python": "Install one: `dnf install python3.11` on RHEL 8, `apt install python3.8` on Ubuntu 18.04.",
    "locked": "Let that run finish, then run this again.",
    "journal-damaged": "Keep a copy of it, then see 'Recovering by hand' in docs/boot.md.",
    "conflict": "Put that part of the file back as we wrote it, or remove our part, then run this again.",
    "drain": "Check the scheduler, or set p2p_drain=none.",
}


@dataclass
class NodeSession:
    name: str
    client: AgentClient
    settings: Settings
    run_id: str
    rollout: Rollout
    log: Callable[[str], None]
    simulated: bool = False
    role: str | None = None  # "a jump host", say, for a node that must stay up

    outcome: Outcome = "unchanged"
    incomplete: bool = False  # something that was asked for did not happen
    ended: bool = False  # later operations leave the node alone
    reboots: int = 0
    findings: list[Finding] = field(default_factory=list)
    tried: list[Attempt] = field(default_factory=list)
    plan: list[PlannedChange] = field(default_factory=list)
    changes: list[JournalEntry] = field(default_factory=list)  # kept or undone by this run
    first_verification: Verification | None = None
    verification: Verification | None = None  # only while it is current
    last_snapshot: Snapshot | None = None
    modified: bool = False
    out_of_service: bool = False
    _probed_at: float | None = None
    _leased: bool = False

    # Knowing

    @property
    def snapshot(self) -> Snapshot:
        return self.last_snapshot if self.last_snapshot and self._probed_at else self.probe()

    def probe(self) -> Snapshot:
        previous = self.last_snapshot
        self.last_snapshot = self.client.probe(self.settings.nvml_timeout)
        self._probed_at = time.monotonic()
        if previous and previous.boot_id != self.last_snapshot.boot_id:
            self.verification = None
        return self.last_snapshot

    def recent_snapshot(self) -> Snapshot:
        """For decisions that a job which has just started would change."""
        recent = self._probed_at and time.monotonic() - self._probed_at < FRESH_SECONDS
        return self.snapshot if recent else self.probe()

    def invalidate(self) -> None:
        """The node may have changed."""
        self._probed_at = self.verification = None

    def verify(self, env: dict[str, str] | None = None) -> Verification:
        """Measure now. A trial of `env` is not the node's result."""
        self.check_interrupt()
        snapshot = self.recent_snapshot()
        obstacle = verify_policy.obstacle(snapshot, self.settings)
        if obstacle:
            result = verify_policy.not_run(snapshot, self.settings, obstacle)
        else:
            request = verify_policy.request(snapshot, self.settings, env)
            for gpu in request.get("gpus", ()):
                if gpu["display"]:
                    self.log(
                        f"warning: {gpu['address']} drives a display, which may freeze if the test hangs"
                    )
            self.log("verifying")
            result = self.client.fetch(Verification, "verify", request, CHANGE_SECONDS)
            if result.result == "fail":
                self.probe()  # the failure may have left faults in the kernel's log
        self.log(f"{result.result}: {result.summary}")
        if env is None:
            self.verification = result
            self.first_verification = self.first_verification or result
        return result

    def measured(self) -> Verification:
        return self.verification or self.verify()

    # Reporting

    def add_finding(self, *findings: Finding) -> None:
        self.findings += [finding for finding in findings if finding not in self.findings]

    def stop(self, outcome: Outcome, *findings: Finding) -> None:
        """End the visit short of its goal. A refusal does not hide what was changed before it."""
        if self.outcome == "unchanged" or outcome not in ("refused", "skipped"):
            self.outcome = outcome
        self.incomplete = self.ended = True
        self.add_finding(*findings)
        for finding in findings:
            self.log(f"{outcome}: {finding.evidence}")

    def check_interrupt(self) -> None:
        if self.rollout.interrupted:
            raise Skipped(
                Finding(
                    cause="interrupted",
                    evidence="the run was interrupted",
                    next_step="Run the same command to resume.",
                    severity="warning",
                )
            )

    @contextlib.contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Whatever goes wrong on this node becomes its result, and spares the others."""
        try:
            yield
        except Skipped as skipped:
            under_way = self.last_snapshot and self.last_snapshot.journal.progress and self.modified
            self.stop(
                "reboot-pending" if under_way and skipped.finding.cause == "interrupted" else "skipped",
                skipped.finding,
            )
        except Refused as refusal:
            self.stop("refused", refusal.finding)
        except NodeError as error:
            lost = isinstance(error, Unreachable)
            if lost or self.modified:
                self.verification = None
            next_step = NEXT_STEPS.get(
                error.cause, "Correct that, then run this again: it resumes or undoes its work."
            )
            outcome: Outcome = (
                "unreachable" if lost else "skipped" if error.cause in ("locked", "drain") else "refused"
            )
            self.stop(outcome, Finding(cause=error.cause, evidence=str(error), next_step=next_step))
        except Exception as error:
            self.verification = None
            evidence = f"{type(error).__name__}: {error}"[:600]
            self.stop(
                "refused",
                Finding(cause="internal-error", evidence=evidence, next_step="Report this as a bug."),
            )

    # Changing

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        if self._leased:
            yield
            return
        held = self.recent_snapshot().lease
        self._request(
            "lease", from_dead_owner=held.owner if held and run_identity.has_died(held.owner) else None
        )
        self._leased = True
        try:
            self.probe()  # another controller may have been here until now
            yield
        finally:
            self._leased = False
            with contextlib.suppress(NodeError):  # it lapses by itself
                self.client.request(
                    "release", {"owner": run_identity.lease_owner(self.run_id), "lease_seconds": 0}, 30
                )

    def apply(self, run: str, fix: str, summary: str, steps: Sequence[Step], **details: Any) -> None:
        change = {
            "run": run,
            "fix": fix,
            "summary": summary,
            "steps": [step.model_dump() for step in steps],
            **details,
        }
        self._mutate("apply", change=change, acts_now=not (details.get("trial") or details.get("needs_boot")))

    def undo(self, entry: JournalEntry) -> None:
        cleanup_steps = chain_of(self.snapshot).cleanup_steps(entry) if entry.arguments else ()
        acts_now = not entry.trial and not entry.arguments
        self._mutate(
            "undo",
            id=entry.id,
            cleanup_steps=[step.model_dump() for step in cleanup_steps],
            acts_now=acts_now,
        )

    def record(self, keep: Sequence[str] = (), **notes: dict[str, Any] | None) -> None:
        self._request("record", keep=keep, notes=notes)

    def _mutate(self, action: str, acts_now: bool, **details: Any) -> None:
        self.modified = True
        try:
            self._request(action, **details)
        finally:
            self._probed_at = None
            if acts_now:
                self.verification = None

    def _request(self, action: str, lease_seconds: float = LEASE_SECONDS, **details: Any) -> None:
        arguments = {
            "owner": run_identity.lease_owner(self.run_id),
            "lease_seconds": lease_seconds,
            **details,
        }
        timeout = CHANGE_SECONDS if action in ("apply", "undo") else 120
        journal = self.client.fetch(JournalOverview, action, arguments, timeout)
        if self.last_snapshot:
            self.last_snapshot = self.last_snapshot.model_copy(update={"journal": journal})

    # Rebooting

    def reboot_left_to_user(self) -> Finding | None:
        is_controller = self.snapshot.boot_id is not None and self.snapshot.boot_id == run_identity.boot_id()
        return reboot_policy.left_to_user(
            self.snapshot, self.settings, "the controller's own machine" if is_controller else self.role
        )

    def reboot(self) -> bool:
        """False if it has to wait for the user."""
        self.check_interrupt()
        before = self.recent_snapshot()
        obstacle = self.reboot_left_to_user() or reboot_policy.would_lose(before, self.settings)
        if obstacle:
            self.stop("reboot-pending", obstacle)
            return False
        self.log("rebooting")
        self.modified = True
        self.invalidate()
        with contextlib.suppress(Unreachable):  # it may go down before it answers
            self._request("reboot", self.settings.reboot_timeout + LEASE_SECONDS, boot_id=before.boot_id)
        self.wait_for_node(leaving_boot=before.boot_id)
        self.reboots += 1
        return True

    def wait_for_node(self, leaving_boot: str | None = None) -> None:
        deadline = time.monotonic() + self.settings.reboot_timeout
        self.invalidate()
        while True:
            try:
                self.client.transport.reconnect()
                if self.client.request("boot_id", {}, 60) != leaving_boot:
                    self._request("renew")
                    # SSH comes up before the driver's services do.
                    self.client.request(
                        "ask",
                        {"argv": ["systemctl", "is-system-running", "--wait"], "timeout": STARTUP_SECONDS},
                        STARTUP_SECONDS + 60,
                    )
                    self.probe()
                    return
                problem = "it is still in the same boot"
            except NodeError as error:
                if error.cause in ("locked", "journal-damaged"):
                    raise
                problem = str(error)
            self.check_interrupt()
            if time.monotonic() >= deadline:
                waited = f"{self.settings.reboot_timeout:.0f} s"
                raise RebootTimeout(
                    f"it did not come back within {waited} ({problem}). {self._describe_next_boot()}"
                )
            time.sleep(min(POLL_SECONDS, self.settings.reboot_timeout / 4))

    def _describe_next_boot(self) -> str:
        entry = next_boot(self.last_snapshot) if self.last_snapshot else None
        if not entry or not self.last_snapshot:
            return "What it will boot next is unknown."
        on_trial = any(change.trial for change in self.last_snapshot.journal.changes)
        when = "Once its trial is used up" if on_trial else "When reset"
        return f"{when}, it boots kernel {entry.kernel} with: {' '.join(entry.args)}"
