import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from marl.cli.arguments import AsJson, Local, Overrides, Trained, Verbose, with_local
from marl.cli.display import match_text, scores_text
from marl.cli.exits import exit_status, own_stdout
from marl.errors import ConfigError


def evaluate(
    run: Trained,
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes for the policy and each baseline.")] = 16,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record the first episode to an .mp4 or .gif file.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Play each group against another run's groups, or `random`."),
    ] = None,
    as_json: AsJson = False,
    local: Local = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate a trained policy. Compares it with baselines and random play, on unseen episodes."""
    from marl.experiments.matches import play_match
    from marl.experiments.scoring import score_run
    from marl.runs.metrics_log import to_json

    with exit_status(unwrapped=local), own_stdout() if as_json else nullcontext(sys.stdout) as output:
        if against:
            if video:
                raise ConfigError("--video cannot be used with --against. Set opponents in fixed_groups.")
            match = play_match(run, against, with_local(overrides, local), episodes)
            print(to_json(match, indent=1) if as_json else match_text(match), file=output)
            return
        scores = score_run(run, with_local(overrides, local), episodes, video)
        print(to_json(scores, indent=1) if as_json else scores_text(scores), file=output)
