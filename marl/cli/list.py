from marl.cli.display import table


def list_presets() -> None:
    """List the presets, the algorithms and the bundled envs."""
    from marl.config.algorithm_settings import SETTINGS
    from marl.config.layers import presets
    from marl.envs.registry import BUNDLED

    # A preset's first line is a comment that describes it.
    rows = [[name, path.read_text().splitlines()[0].removeprefix("# ")] for name, path in presets().items()]
    print(f"Presets:\n{table(rows)}\nAlgorithms: {', '.join(SETTINGS)}\nEnvs: {', '.join(BUNDLED)}")
