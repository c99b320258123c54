"""Runs an artifact of `support.model` in a new process, and prints the work that it took.

Usage: load_artifact.py KIND PATH with|without
For another model, PATH.pt holds its arguments and its output.
"""

import json
import sys
from pathlib import Path

import torch
from cases import ramp
from support import model, prefer

import inductor_dedup
from inductor_dedup import testing

kind, path, plug_in = sys.argv[1:]
x = ramp(100, testing.enable())
saved = Path(f"{path}.pt")
arguments, expected = torch.load(saved) if saved.exists() else ([x], 3 * x + 3)
if plug_in == "with":
    inductor_dedup.install(strict=True)
else:  # the stand-in is already loaded, and nothing more of the package can be
    sys.modules.update({name: None for name in sys.modules if name.startswith("inductor_dedup")})

with testing.record(timing=prefer(64)) as seen:
    if kind == "mega-cache":
        torch.compiler.load_cache_artifacts(Path(path).read_bytes())
        got = torch.compile(model, dynamic=False)(x)
    elif kind == "aoti":
        got = torch._inductor.aoti_load_package(path)(x)
    else:
        (got,) = torch._inductor.CompiledArtifact.load(path=path, format=kind)(*arguments)
torch.testing.assert_close(got, expected)
blocks = [launch.config.get("BLOCK") for launch in seen.launches if "triton_" not in launch.kernel]
print(json.dumps([seen.built("scale"), len(seen.benchmarks), blocks]))
