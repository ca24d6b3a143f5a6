"""A setting's way from the file to the loss is short, and has one check."""

import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

from harness import ROOT, marl_says

VALUE = 0.2345
EXPERIMENT = f"""
algorithm: ppo
env: cue-matching
clip_param: {VALUE}
train_batch_size_per_learner: 32
min_sample_timesteps_per_iteration: 0
evaluation_config: {{explore: false}}
stop: {{env_steps: 32}}
"""


def holds_value(held, depth=3):
    if isinstance(held, dict | list | tuple):
        return depth and any(
            holds_value(e, depth - 1) for e in (held.values() if type(held) is dict else held)
        )
    return type(held) is float and held == VALUE


def test_a_setting_crosses_at_most_ten_files_and_is_checked_once():
    """A file counts if one of its functions holds the value, alone or in a dict or a list.

    Passing the checked `Settings` along does not count, since that never touches the value.
    """
    files, calls = set(), Counter()

    def trace(frame, event, result):
        path = frame.f_code.co_filename
        is_ours = path.startswith(f"{ROOT}/marl/")
        if event in ("call", "return") and is_ours and holds_value([*frame.f_locals.values(), result], 4):
            files.add(Path(path).name)
            calls[frame.f_code.co_name] += event == "call"
            if path.endswith("losses.py"):
                sys.setprofile(None)

    import_module("marl.algorithms.objectives.ppo")  # tracing torch's import would be slow
    Path("mine.yaml").write_text(EXPERIMENT)
    sys.setprofile(trace)
    try:
        marl_says("train", "mine.yaml", "--out", "run")
    finally:
        sys.setprofile(None)
    assert {"files.py", "losses.py"} <= files and len(files) <= 10, sorted(files)
    assert (calls["check"], calls["translate"]) == (1, 0)
