from marl.cli.arguments import Local, Overrides, Source
from marl.cli.exits import exit_status


def check(experiment: Source, overrides: Overrides = None, local: Local = False) -> None:
    """Play an experiment's env at random, and say what is wrong or slow."""
    from marl.experiments.checking import check_env
    from marl.experiments.experiment import load_experiment

    with exit_status(unwrapped=local):
        checked = load_experiment(experiment, [*(overrides or []), *["local=true"] * local])
        team, found = check_env(checked)
    print(
        f"Groups: {team}\nPlayed {found.steps.calls:,} steps and {found.episodes.total():,} episodes "
        f"at random: {found.steps.milliseconds:.2f} ms a step, {found.resets.milliseconds:.2f} ms a reset."
    )
    for warning in found.warnings:
        print(f"Warning: {warning}")
    print(f"The env keeps the contract, and {checked.algorithm} can train on it.")
