"""File formats, to read and to write."""
