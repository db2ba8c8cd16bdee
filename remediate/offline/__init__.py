"""All that works from files alone."""
