"""What to try next, and what is allowed. Pure."""
