from marl.cli.arguments import Local, Overrides, Run
from marl.cli.exits import exit_status
from marl.cli.train import train_into


def resume(run: Run, overrides: Overrides = None, local: Local = False) -> None:
    """Go on with a run from its last whole checkpoint, with any settings changed."""
    from marl.experiments.planning import plan_experiment
    from marl.experiments.resuming import Resumption
    from marl.experiments.run_folder import RunFolder

    with exit_status():
        folder = RunFolder.open(run)
        resumption = Resumption.of(folder, overrides or [], local)
        if resumption.is_over(folder):
            print(
                f"The run has reached its `stop`, at {resumption.env_steps:,} env steps and "
                f"{resumption.seconds:.0f} s. To go on, raise stop.env_steps or stop.seconds."
            )
            return
        plan_experiment(resumption.experiment)
    train_into(folder, resumption.experiment, resumption)
