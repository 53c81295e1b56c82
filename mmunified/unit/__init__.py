"""UniT."""
