"""The job file's values and expressions, compiled to functions."""
