"""Plays many lives and lists those that break a promise, or tells one."""

import argparse
import sys
import time
from collections import Counter

from simulation.trial import scratch_folder
from simulation.world import Broken

from life.story import Life


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m life", description=__doc__)
    parser.add_argument("--runs", type=int, help="how many lives to play; without it, --seed is told")
    parser.add_argument("--seed", type=int, default=1, help="the first seed, or the one to tell")
    given = parser.parse_args()
    broken, happened = 0, Counter()
    with scratch_folder() as folder:
        for seed in range(given.seed, given.seed + (given.runs or 1)):
            life = Life(seed, folder)
            try:
                life.play()
            except Broken as error:
                broken += 1
                print(str(error).replace("\n", " "), flush=True)
            happened += life.happened
    if given.runs:
        print(f"{given.runs:,} lives, {broken:,} broken, {time.process_time():.0f} s of CPU. {dict(happened)}")
    else:
        print(life.story())
    return int(broken > 0)


sys.exit(main())
