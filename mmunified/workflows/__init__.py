"""The Python API behind each subcommand."""
