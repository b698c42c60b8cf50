"""Run under the test driver: measure each [protocol, cache words] given as JSON, compiling the kernels once."""

import json
import os
import sys
from functools import cache

from cachecliff.probe.cuda import driver
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.run import measure

driver.compile_cubin = cache(driver.compile_cubin)
for protocol, words in json.loads(sys.argv[1]):
    os.environ["FAKE_CUDA_CACHE"] = words
    print(json.dumps(measure(parse_protocol(protocol))), flush=True)
