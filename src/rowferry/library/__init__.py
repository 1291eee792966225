"""The library: the same runs as the command, for callers that block or await."""
