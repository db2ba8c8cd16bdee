"""All that acts on a node."""
