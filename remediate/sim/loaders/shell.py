"""Evaluate a simulated node's shell settings with a real shell that can do nothing else."""

import functools
import shutil
import subprocess

from remediate.agent.process import Completed

# Restricted bash with no PATH starts no program and redirects no output; `kill` is the builtin that is left.
# `tr` is let in, as it opens no file.
CONFINEMENT = (
    f"enable -n kill enable; PATH=/nonexistent; hash -p {shutil.which('tr') or 'tr'} tr; set -r; set -e\n"
)


@functools.lru_cache(maxsize=256)
def evaluate(script: str) -> Completed:
    done = subprocess.run(
        [shutil.which("bash") or "bash", "--posix", "--noprofile", "--norc", "-s"],
        input=(CONFINEMENT + script).encode("utf-8", "surrogateescape"),
        env={},
        capture_output=True,
        timeout=60,
    )
    output = done.stdout.decode("utf-8", "surrogateescape")
    return Completed(done.returncode, output, done.stderr.decode(errors="replace"))
