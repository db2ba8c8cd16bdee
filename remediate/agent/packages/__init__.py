"""The driver's packages under apt and dnf. `dry_run` only reads; the write gate calls `change`."""
