"""Times rowferry beside its peers, as whole processes against servers on 127.0.0.1, and prints a Markdown table."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import airbyte
import cluster
import pulling
import scaling
import sending
from rig import ROOT, Rig

SUITES = {suite.__name__: suite for module in (sending, pulling, airbyte, cluster, scaling) for suite in module.SUITES}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"by default all of: {', '.join(SUITES)}")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--folder", help="where to work; it should be on a real disk, as the journal is synced")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - SUITES.keys():
    parser.error(f"no such suite: {', '.join(unknown)}")

subprocess.run([sys.executable, "-m", "compileall", "-q", ROOT / "src"], check=True)  # as installing does
with tempfile.TemporaryDirectory(prefix="rowferry-benchmark-", dir=arguments.folder) as folder:
    rig = Rig(Path(folder).absolute(), arguments.rounds)
    with rig.nginx():
        print("| work | rowferry | peak memory | as fast as |\n|---|---|---|---|")
        for name in arguments.suites or SUITES:
            SUITES[name](rig)
