import sys

from marl.cli.arguments import AsJson, Local, Overrides, Source, with_local
from marl.cli.display import placement_text
from marl.cli.exits import exit_status


def plan(
    experiment: Source, overrides: Overrides = None, as_json: AsJson = False, local: Local = False
) -> None:
    """Show where each process would run, without starting any."""
    from marl.config.experiment import load_experiment
    from marl.experiments.planning import plan_experiment, replay_caution
    from marl.runs.metrics_log import to_json

    with exit_status():
        checked = load_experiment(experiment, with_local(overrides, local))
        placement = plan_experiment(checked).to_json()
    if caution := replay_caution(checked):
        print(f"Warning: {caution}", file=sys.stderr)
    if as_json:
        print(to_json(placement, indent=1))
    else:
        print(placement_text(placement))
        print(f"In all, {placement['envs']} envs, each with any simulator that it starts.")
