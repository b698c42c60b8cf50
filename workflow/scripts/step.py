"""Run one step. Under `--sdm conda` the environment has the dependencies but not cachecliff itself."""

import os
import sys

os.environ.update(MPLBACKEND="agg")
sys.path.append(sys.argv[1])

from cachecliff.process import tune
from cachecliff.runner.step import main

tune()
main(*sys.stdin)
