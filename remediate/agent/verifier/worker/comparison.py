"""Say how data that arrived differs from what was sent. Always on the CPU."""

from __future__ import annotations

from typing import Any

import torch


def size_in_words(size: int) -> str:
    for shift, unit in (20, "MiB"), (10, "KiB"):
        if size >= 1 << shift:
            return f"{size >> shift} {unit}"
    return f"{size} bytes"


def damage(arrived: Any, expected: Any, before: Any = None) -> str | None:
    """Describe what arrived wrong, or return None. `before` is what the destination was filled with."""
    if torch.equal(arrived, expected):
        return None
    size = size_in_words(expected.numel() * expected.element_size())
    if before is not None and torch.equal(arrived, before):
        return f"{size} never arrived"
    wrong = arrived != expected
    count = int(wrong.sum())
    if count > 1 and not arrived[wrong].any():
        return f"zeros arrived in place of {count} of {expected.numel()} values ({size})"
    return f"{count} of {expected.numel()} values arrived wrong ({size})"
