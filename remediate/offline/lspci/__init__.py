"""A snapshot from the text that `lspci` prints, with `unknown` saying what that text could not show."""

from remediate.offline.lspci.machine import parse

__all__ = ["parse"]
