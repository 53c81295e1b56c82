"""The HTML report that `mmunified train` and `mmunified test` leave."""
