import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from marl.cli.arguments import AsJson, Local, Overrides, Trained, Verbose, with_local
from marl.cli.display import cross_play_text, match_text, scores_text
from marl.cli.exits import exit_status, own_stdout
from marl.errors import ConfigError
from marl.files import local_path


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
    teammates: Annotated[
        list[Path] | None,
        typer.Option("--with", metavar="RUN", help="Another run, for a cross-play table. Can be repeated."),
    ] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:CALLABLE", help="A script to score beside the policy. Can be repeated."),
    ] = None,
    env_configs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LIST", help="Changes to env_config, each scored apart: a YAML list, or its file."
        ),
    ] = None,
    as_json: AsJson = False,
    local: Local = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate a trained policy. Compares it with baselines and random play, on unseen episodes."""
    from marl.experiments.matches import cross_play, play_match
    from marl.experiments.scoring import score_env_configs, score_run
    from marl.runs.metrics_log import to_json

    changes, scripts = with_local(overrides, local), baseline or []
    with exit_status(unwrapped=local), own_stdout() if as_json else nullcontext(sys.stdout) as output:
        if against and video:
            raise ConfigError("--video cannot be used with --against. Set opponents in fixed_groups.")
        ways: dict[str, object] = {"--against": against, "--with": teammates, "--env-configs": env_configs}
        ways |= {"--video": video, "--baseline": baseline if against or teammates else None}
        if len(given := [name for name, value in ways.items() if value]) > 1:
            raise ConfigError(f"{given[0]} and {given[1]} cannot be combined. Run the command once for each.")
        if against:
            match = play_match(run, against, changes, episodes)
            print(to_json(match, indent=1) if as_json else match_text(match), file=output)
        elif teammates:
            pairs = cross_play([run, *teammates], changes, episodes)
            print(to_json(pairs, indent=1) if as_json else cross_play_text(pairs), file=output)
        elif env_configs:
            configs = [each for source in env_configs for each in _listed(source)]
            each_scored = score_env_configs(run, configs, changes, episodes, scripts)
            if as_json:
                print(to_json({"env_configs": list(each_scored)}, indent=1), file=output)
                return
            for scores in each_scored:
                print(f"With env_config {to_json(scores['env_config'])}\n{scores_text(scores)}", flush=True)
        else:
            scores = score_run(run, changes, episodes, video, scripts)
            print(to_json(scores, indent=1) if as_json else scores_text(scores), file=output)


def _listed(source: str) -> list[dict[str, object]]:
    """The list of `--env-configs`, from its text or its file."""
    from marl.config import files

    found: object = None
    if source.lstrip().startswith(("[", "{")):
        found = files.read_value(source, "--env-configs")
    elif (path := local_path(source)).exists() or not {"=", ":"} & set(source):
        found = files.read(path, list_key="env_configs").values.get("env_configs")
    if not (isinstance(found, list) and found and all(isinstance(each, dict) for each in found)):
        raise ConfigError(
            "--env-configs takes a list of changes to env_config, as in '[{map: a}, {map: b}]', or a file "
            "that holds one."
        )
    return found
