import sys

from marl.cli.arguments import AsJson, Local, Overrides, Source, with_local
from marl.cli.display import placement_text, table
from marl.cli.exits import exit_status


def plan(
    experiment: Source, overrides: Overrides = None, as_json: AsJson = False, local: Local = False
) -> None:
    """Show where each process would run, without starting any."""
    from marl.cluster.shipping import MOST_SHOWN
    from marl.config.experiment import load_experiment
    from marl.experiments.planning import preview, replay_caution
    from marl.runs.metrics_log import to_json

    with exit_status():
        checked = load_experiment(experiment, with_local(overrides, local))
        planned, shipment = preview(checked)
    placement, files = planned.to_json(), sorted(map(str, shipment.files)) if shipment else []
    if caution := replay_caution(checked):
        print(f"Warning: {caution}", file=sys.stderr)
    if as_json:
        print(to_json({**placement, "files_to_send": files} if shipment else placement, indent=1))
    else:
        print(placement_text(placement))
        print(f"{placement['envs']} envs in total. Each may start its own simulator.")
        if shipment:
            print(f"Files to upload to the cluster: {shipment.summary()}")
            if len(files) > MOST_SHOWN:
                print("--json lists them all.")


def list_presets() -> None:
    """List the presets, the algorithms and the bundled envs."""
    from marl.config.algorithm_settings import SETTINGS
    from marl.config.layers import presets
    from marl.envs.registry import BUNDLED

    # A preset's first line is a comment that describes it.
    rows = [[name, path.read_text().splitlines()[0].removeprefix("# ")] for name, path in presets().items()]
    print(f"Presets:\n{table(rows)}\nAlgorithms: {', '.join(SETTINGS)}\nEnvs: {', '.join(BUNDLED)}")
