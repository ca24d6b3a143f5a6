from marl.cli.arguments import Local, Overrides, Run, Verbose
from marl.cli.exits import exit_status
from marl.cli.sweep import sweep_into
from marl.cli.train import train_into
from marl.errors import ConfigError


def resume(run: Run, overrides: Overrides = None, local: Local = False, verbose: Verbose = False) -> None:
    """Resume a run or a sweep. A run restarts from its last complete checkpoint, and takes overrides."""
    from marl.experiments.planning import plan_experiment
    from marl.experiments.resuming import Resumption
    from marl.experiments.sweeps.folder import FILE, SweepFolder
    from marl.runs.folder import RunFolder

    if (run.expanduser() / FILE).exists():
        with exit_status():
            if overrides or local:
                raise ConfigError(
                    "A sweep cannot be resumed with overrides or --local. "
                    "To change one trial, resume that trial's folder."
                )
            sweep = SweepFolder.open(run)
        sweep_into(sweep)
        return
    with exit_status():
        folder = RunFolder.open(run)
        resumption = Resumption.of(folder, overrides or [], local)
        if resumption.is_over(folder) and resumption.experiment.settings.is_offline:
            print("The run has ended. To train further, raise input_updates, or any stop.seconds.")
            return
        if resumption.is_over(folder):
            print(
                f"The run has reached its `stop`, at {resumption.env_steps:,} env steps and "
                f"{resumption.seconds:.0f} s. To train further, raise stop.env_steps or stop.seconds."
            )
            return
        plan_experiment(resumption.experiment)
    train_into(folder, resumption.experiment, resumption)
