"""A job's life: seeded stories of edits, runs and kills between which a witness checks that no row is lost or doubled.

From tests/, `python -m life --runs 20000` plays many, and `python -m life --seed 7` tells one.
"""
