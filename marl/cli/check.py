from pathlib import Path
from typing import Annotated

import typer

from marl.cli.arguments import Local, Overrides, Source, with_local
from marl.cli.exits import exit_status


def check(
    experiment: Source,
    overrides: Overrides = None,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where to save a rendered frame. Default: a PNG in runs/."),
    ] = None,
    local: Local = False,
) -> None:
    """Test an experiment's env. Plays it with random actions, and reports errors and timings."""
    from marl.config.experiment import load_experiment
    from marl.experiments.checking import check_env, save_picture

    with exit_status(unwrapped=local):
        checked = load_experiment(experiment, with_local(overrides, local))
        team, found, seen = check_env(checked)
        path = picture or Path("runs", f"{checked.name}-check.png")
        draws = found.picture is not None or (picture and not seen)
        if draws:
            save_picture(found.picture, path)
        inputs = path.with_stem(f"{path.stem}-perception") if draws else path
        if seen:
            save_picture(seen.picture, inputs)
    print(
        f"Groups: {team}\nPlayed {found.steps.calls:,} steps and {found.episodes.total():,} episodes "
        f"with random actions: {found.steps.milliseconds:.2f} ms a step, "
        f"{found.resets.milliseconds:.2f} ms a reset."
    )
    if found.stepping:
        print(f"Stepping: {found.stepping}")
    if seen:
        print(f"Perception: {seen.describe()}\nSaved a picture of what the model is given: {inputs}")
    if draws:
        print(f"Saved the first frame of an episode: {path}")
    for warning in found.warnings:
        print(f"Warning: {warning}")
    print(f"The env passed the checks, and {checked.algorithm} can train on it.")


def check_gpu(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to save the report.")] = Path(
        "gpu-check.txt"
    ),
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Do a dry run on the CPU.")] = False,
) -> None:
    """Test every GPU feature of marl on this machine."""
    from marl.experiments.gpu_check.run import check_machine

    with exit_status():
        passed = check_machine(out, rehearse)
    raise typer.Exit(0 if passed else 1)
