"""What concerns a whole run: its limits, its report's files, and the dry run that was approved for it."""

import os
from collections.abc import Sequence
from pathlib import Path

from remediate.engine.capacity import Limits
from remediate.engine.config import SettingsError
from remediate.model import Settings
from remediate.model.report import Report
from remediate.model.settings import nodes_in
from remediate.offline import files
from remediate.planning import approval


class FleetSettings:
    """The run's limits, its report's files and its approved plans. Where nodes differ, the careful win."""

    def __init__(self, run_id: str, deploy: str, dry: bool, everyone: Sequence[Settings]) -> None:
        self._size, self._default_report = len(everyone), Path(f"reports/{run_id}.json")
        paths = {each.plan for each in everyone if each.plan}
        reports = {path: _load_plan(path, deploy) for path in paths}
        self._plans = {path: approval.by_node(report) for path, report in reports.items()}
        self._approved_caps = [] if dry else [report.max_down or 1 for report in reports.values()]
        self.settle(everyone or [Settings()])

    def settle(self, everyone: Sequence[Settings]) -> None:
        cap = min(nodes_in(each.max_down, self._size) for each in everyone)
        self.limits = Limits(
            max_down=min([cap, *self._approved_caps]),
            failure_budget=min(nodes_in(each.failure_budget, self._size) for each in everyone),
            cap_is_strict=any("max_down" in each.model_fields_set for each in everyone),
        )
        # The dry run's p2p_report is often still set, and resuming needs the plan that it wrote.
        taken = set(map(os.path.realpath, self._plans))
        named = (each.report for each in everyone if each.report)
        self.report_path = next((p for p in named if os.path.realpath(p) not in taken), self._default_report)
        self.report_formats = everyone[0].report_formats

    def approval_of(self, name: str, settings: Settings) -> approval.Approval | None:
        return self._plans[settings.plan].get(name) if settings.plan else None


def _load_plan(path: Path, deploy: str) -> Report:
    """Read a dry run's report. Raises SettingsError for one that is no plan of this deploy."""
    try:
        plan = files.load_report(path.absolute())
        if not plan.dry or plan.interrupted:
            raise ValueError(f"{path} is not the report of a finished dry run; make one with --dry")
        if plan.max_down is None:
            raise ValueError(f"{path} is from a release whose dry runs cannot be approved; make a new one")
        if deploy and plan.deploy != deploy:
            raise ValueError(f"{path} is a plan for {plan.deploy or 'another deploy'}, not for {deploy}")
    except ValueError as error:
        raise SettingsError(f"p2p_plan: {error}") from None
    return plan
