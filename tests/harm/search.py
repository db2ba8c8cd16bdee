"""Search for harm: `python -m tests.harm.search SEQUENCES [SEED ...]`, with a process for each seed."""

import sys
from concurrent.futures import ProcessPoolExecutor

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.harm.model import Fleet
from tests.harm.themes import THEMES

STEPS = 4  # one builds the nodes, and each of the others is a deploy and what comes before it


def search(sequences, first_seed=0, themes=tuple(THEMES)):
    """Return how many sequences did no harm, or raise with the steps of one that did."""
    options = settings(
        max_examples=sequences,
        stateful_step_count=STEPS,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        phases=[Phase.generate],  # sequences are short, and shrinking one takes minutes
        suppress_health_check=list(HealthCheck),
    )
    before = Fleet.sequences
    run_state_machine_as_test(seed(first_seed)(lambda: Fleet(themes)), settings=options)
    return Fleet.sequences - before


if __name__ == "__main__":
    total, *seeds = map(int, sys.argv[1:])
    seeds = seeds or [1, 2]
    with ProcessPoolExecutor() as pool:
        done = sum(pool.map(search, [-(-total // len(seeds))] * len(seeds), seeds))
    print(f"No harm in {done} sequences on simulated nodes.")
