"""Records, and pure functions of them."""
