"""Join a pyinfra command before it connects, if one of its deploy files uses our operations.

pyinfra loads deploy files only after connecting, and not at all when every host is unreachable. It
does import every connector first, so this module is registered as one. Other runs are left untouched.
"""

from typing import NoReturn

from pyinfra.api.exceptions import InventoryError

from remediate.pyinfra_glue.deploy_files import use_remediate
from remediate.pyinfra_glue.options import command_line


class Hook:
    handles_execution = False

    @staticmethod
    def make_names_data(name: str | None = None) -> NoReturn:
        raise InventoryError("@remediate is no host; use @local, a host's name or @sim/NAME")


def _join_if_ours() -> None:
    if use_remediate((command_line() or {}).get("operations") or ()):
        from remediate.pyinfra_glue import patches

        patches.take_over_connecting()


_join_if_ours()
