"""Wires the parts into a run: its start, its work, its ending, and what can be asked of it."""
