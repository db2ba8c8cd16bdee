"""Join a pyinfra command before it connects, if one of its deploy files uses our operations.

pyinfra loads deploy files only after connecting, and not at all when every host is unreachable. It
does import every connector's module first, and ours calls this. Other runs are left untouched.
"""

import re
from pathlib import Path

from remediate.pyinfra_glue.options import command_line

IMPORTS_US = re.compile(r"(?m)^\s*(from|import) remediate(\.| import (\([^)]*|.*))\bp2p\b")


def join_if_ours() -> None:
    options = command_line()
    files = [Path(name) for name in (options or {}).get("operations") or () if name.endswith(".py")]
    if any(file.is_file() and IMPORTS_US.search(file.read_text(errors="replace")) for file in files):
        from remediate.pyinfra_glue import patches

        patches.take_over_connecting()
