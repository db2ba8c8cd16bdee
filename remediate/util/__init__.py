"""Helpers that import nothing else of ours."""
