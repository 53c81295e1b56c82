"""Models as files for other runtimes: their graphs, formats and checks."""
