"""The command line: one module per command, each returning a `Report`."""
