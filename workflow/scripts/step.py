"""Run one step. Under `--sdm conda` the environment has the dependencies but not cachecliff itself."""

import os
import sys

# One BLAS thread, so that sums are taken in the same order everywhere.
os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", MPLBACKEND="agg")
sys.path.append(sys.argv[1])

from cachecliff.runner.step import main

main(*sys.stdin)
