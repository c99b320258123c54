"""Four threads install the plug-in and compile at once. Prints what they did between them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from cases import STATIC, launch_tuned, ramp
from support import BY_SIZE

import inductor_dedup
from inductor_dedup import testing

DOUBLINGS = [
    lambda x: launch_tuned(BY_SIZE, x, 2.0),
    lambda x: launch_tuned(BY_SIZE, x + x, 1.0),
    lambda x: launch_tuned(BY_SIZE, -x, -2.0),
    lambda x: launch_tuned(BY_SIZE, launch_tuned(BY_SIZE, x, 4.0), 0.5),
]
x = ramp(100, testing.enable())
together = threading.Barrier(len(DOUBLINGS))


def compile_in_thread(model):
    together.wait()
    inductor_dedup.install(strict=True)
    compiled = torch.compile(model, **STATIC)
    compiled(x)
    return compiled


# The stand-in launches in one thread at a time, so the numbers are taken afterwards.
with testing.record(execute=False) as seen, ThreadPoolExecutor(len(DOUBLINGS)) as threads:
    models = list(threads.map(compile_in_thread, DOUBLINGS))
for model in models:
    torch.testing.assert_close(model(x), 2 * x)
winners = {str(launch.config) for launch in seen.launches}
print(json.dumps([seen.definitions, seen.built("scale"), len(winners)]))
