"""The state machine finds no harm, and does find it once a rule is switched off."""

import pytest

from remediate.agent import disruption
from tests.harm.search import search

jobs_on = disruption.jobs_on


def jobs_in_nvml_alone(state, addresses):
    return jobs_on({**state, "cuda_processes": []}, addresses)


RULES_OFF = {
    "one way to reboot": ("agent.last_look.check", lambda *_: None, "work in the way"),
    "unknown is never yes": ("agent.disruption.jobs_on", jobs_in_nvml_alone, "work in the way"),
    "one pass is no proof": ("planning.confirmation.IN_A_ROW", 1, "thin evidence"),
    "consent is this run's": ("planning.consent.covers", lambda *_: True, "changing minds"),
    "an undo is a change": ("planning.undo_policy.harm_to_vms", lambda *_: None, "VMs"),
}


@pytest.mark.parametrize("seed", [1, 2])
def test_no_sequence_does_harm(seed):
    assert search(40, seed) >= 40


@pytest.mark.parametrize("rule", RULES_OFF)
def test_harm_is_found_without_each_rule(monkeypatch, rule):
    name, replacement, theme = RULES_OFF[rule]
    monkeypatch.setattr(f"remediate.{name}", replacement)
    with pytest.raises(AssertionError, match=r"^harm: ") as found:
        search(600, themes=[theme])
    print(found.value)
