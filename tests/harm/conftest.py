import pytest

from tests.harm.world import World
from tests.lab import BROKEN


@pytest.fixture
def make_world(tmp_path):
    return lambda machine=BROKEN, **changes: World(tmp_path, machine.but(**changes))
