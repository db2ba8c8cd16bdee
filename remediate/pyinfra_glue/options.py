"""The options that pyinfra was started with."""

import sys
from typing import Any


def command_line() -> dict[str, Any] | None:
    """pyinfra's options, or None when this is not its command-line tool."""
    import pyinfra

    if not pyinfra.is_cli:
        return None
    from pyinfra_cli.cli import cli

    options: dict[str, Any] = cli.make_context("pyinfra", sys.argv[1:], resilient_parsing=True).params
    return options
