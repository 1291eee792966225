"""HTTP APIs as a source and as a target: pages, steps and batches."""
