"""Runs the commands on standard input, one JSON list of words a line, each in a process of its own.

The processes are forks of this one, which has paid once for importing RLlib and torch.
"""

import json
import os
import runpy
import sys

import ray.rllib  # noqa: F401
import torch._dynamo  # noqa: F401

for program, *words in list(map(json.loads, sys.stdin)):
    if not os.fork():
        if program == "python":
            sys.path[0] = ""
            exec(words[1], {"__name__": "__main__"})
        else:
            del sys.path[0]
            sys.argv = [os.path.join(os.path.dirname(sys.executable), program), *words]
            runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    if os.wait()[1]:
        sys.exit(f"Failed: {program} {words}")
