"""A snapshot that is safe to share, and from which the same findings and plan follow."""

from remediate.offline.redact.fields import redacted

__all__ = ["redacted"]
