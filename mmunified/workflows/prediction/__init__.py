"""What `mmunified predict` reads and writes."""
