"""Every algorithm's actor and objective, built without Ray."""

import torch
from gymnasium import spaces
from harness import group_of, random_stream

from marl.algorithms.actors import QActor, stochastic_actor
from marl.algorithms.mixers import Mixer, MonotonicMixer, SumMixer
from marl.algorithms.objectives import PPOObjective, QObjective
from marl.algorithms.settings import PPOSettings, QSettings

KINDS = ["qmix", "vdn", "dqn", "ppo", "mappo", "mappo-continuous"]


def loss_on(device, kind, recurrent, spoil=lambda stream: None):
    """The loss of a seeded random stream, and the actor after a backward pass."""
    torch.manual_seed(0)
    group = group_of(spaces.Box(-1, 1, (2,)) if "continuous" in kind else spaces.Discrete(3))
    if "ppo" in kind:
        settings = PPOSettings(recurrent=recurrent)
        actor = stochastic_actor(group, settings.architecture())
        objective = PPOObjective(actor, group, "mappo" in kind, settings)
    else:
        settings = QSettings(recurrent=recurrent, td_lambda=0.5)
        actor = QActor(group, settings.architecture())
        objective = QObjective(
            actor, {"qmix": MonotonicMixer(group, 8), "vdn": SumMixer(), "dqn": Mixer()}[kind], settings
        )
    actor.to(device), objective.to(device)
    stream = random_stream(group, memory_size=actor.memory_size)
    spoil(stream)
    rows = {name: torch.from_numpy(array).to(device) for name, array in stream.items()}
    if "ppo" in kind:
        rows = objective.prepare(actor, rows)
    else:
        objective.observe(actor, rows)
        objective.update_targets(actor, 0.5)
    loss, _ = objective.loss(actor, {name: column.unflatten(0, (5, 8)) for name, column in rows.items()})
    loss.backward()
    return loss, actor
