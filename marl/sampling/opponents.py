"""Groups that do not learn: `fixed_groups`."""

from marl.config.settings import Settings
from marl.envs.registry import find_callable
from marl.envs.specs.groups import Group, Team, module_id
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.scripts import Script
from marl.errors import ConfigError
from marl.runs.checkpoint import Checkpoint, SavedActor


def learning_groups(team: Team, settings: Settings) -> list[Group]:
    """The groups that are not fixed."""
    try:
        fixed = {team.group(name).name for name in settings.fixed_groups}
    except ConfigError as error:
        raise ConfigError(f"fixed_groups: {error}") from None
    if len(fixed) == len(team.groups):
        raise ConfigError("fixed_groups holds every group, so nothing would learn.")
    return [group for group in team.groups if group.name not in fixed]


def read_policies(settings: Settings) -> dict[str, SavedActor]:
    """The saved actors of fixed groups. The trainer reads them once, since their run may go on."""
    found = {}
    for name, player in settings.fixed_groups.items():
        if isinstance(player, dict) and "policy" in player:
            actors = Checkpoint(player["policy"]).actors()
            wanted = module_id(player.get("group", name))
            if wanted not in actors and (len(actors) > 1 or "group" in player):
                raise ConfigError(
                    f"fixed_groups.{name}: {player['policy']} has no policy for a group {wanted!r}. "
                    f"Set `group` to one of: {', '.join(actors)}."
                )
            found[module_id(name)] = actors.get(wanted) or next(iter(actors.values()))
    return found


def check_fits(saved: SavedActor, group: Group) -> None:
    """Refuses an actor of other spaces. Names may differ, so that one side's policy can play the other."""
    then, now = (
        [(agent.observation, agent.actions) for agent in each.agents] for each in (saved.group, group)
    )
    if then != now:
        raise ConfigError(
            f"fixed_groups.{group.name}: the saved policy has other agents or spaces.\n"
            f"  Saved: {saved.group.describe()}\n  Now:   {group.describe()}"
        )


def scripts_for(envs: EnvPool, settings: Settings) -> list[Script]:
    """The scripts of fixed groups, for these envs."""
    return [
        Script(find_callable(player["script"], f"fixed_groups.{name}"), envs.team.group(name), envs.num_envs)
        for name, player in settings.fixed_groups.items()
        if isinstance(player, dict) and "script" in player
    ]
