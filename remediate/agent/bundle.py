"""Send the agent to another interpreter over standard input, so that nothing is installed there.

Run `PYTHON -c BOOTSTRAP` and feed it `program(entry, argument)`: two lines, the sources and the call.
"""

from __future__ import annotations

import base64
import functools
import importlib.util
import json
import os
import zlib
from typing import Any

PACKAGE = "remediate_agent"
NO_INPUT = "nothing arrived on standard input"
NOT_FOR_THE_GUARD = ("pynvml", f"{PACKAGE}.verifier.", f"{PACKAGE}.live.")

# Lines before the marked one are skipped: sudo leaves a password unread when it needs none.
BOOTSTRAP = (
    "import sys;sys.path[:]=filter(None,sys.path);import base64,json,zlib;"
    f'l=next((l for l in sys.stdin or () if l.startswith("remediate-bundle ")),0) or sys.exit("{NO_INPUT}");'
    "s=json.loads(zlib.decompress(base64.b64decode(l[17:])));g={};"
    f'exec(s["{PACKAGE}.loader"],g);g["start"](s,json.loads(next(sys.stdin)))'
)
PROMPT = "print(flush=True);"  # goes before it, for a caller that sends nothing until Python runs


def program(
    entry: str, argument: Any, with_pynvml: bool = False, environment: dict[str, str] | None = None
) -> str:
    """Build the standard input that calls `entry` ("module:function" in this package) with `argument`."""
    call = {"entry": entry, "argument": argument, "environment": environment or {}}
    return f"{_packed(() if with_pynvml else ('pynvml',))}\n{json.dumps(call)}\n"


def guard_program(orders: Any) -> str:
    """Build the guard's `program`, at half the size: each write of the journal holds it during a trial."""
    call = {"entry": "guard:main", "argument": orders}
    return f"{_packed(NOT_FOR_THE_GUARD)}\n{json.dumps(call)}\n"


def argument_of(program: str) -> Any:
    """Return what `program` would pass to its entry, for a caller that answers in its own process."""
    return json.loads(program[program.rindex("\n", 0, -1) :])["argument"]


@functools.lru_cache(maxsize=None)
def _packed(left_out: tuple[str, ...]) -> str:
    carried = {name: source for name, source in sources().items() if not name.startswith(left_out)}
    packed = zlib.compress(json.dumps(carried).encode(), 3)
    return "remediate-bundle " + base64.b64encode(packed).decode()


def sources() -> dict[str, str]:
    carried = getattr(globals()["__loader__"], "sources", None)
    if carried is not None:
        return dict(carried)
    here = os.path.dirname(__file__)
    files = (os.path.join(folder, name) for folder, _, names in os.walk(here) for name in names)
    paths = {
        PACKAGE + path[len(here) : -3].replace(os.sep, "."): path for path in files if path.endswith(".py")
    }
    pynvml = importlib.util.find_spec("pynvml")
    if pynvml and pynvml.origin:
        paths["pynvml"] = pynvml.origin
    found = {}
    for module, path in sorted(paths.items()):
        with open(path, encoding="utf-8") as file:
            found[module] = file.read()
    return found
