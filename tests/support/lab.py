"""A researcher's own code, and small games for self-play and curricula."""

from typing import ClassVar

import numpy as np
import torch
from gymnasium import Env, spaces
from ray.rllib.callbacks.callbacks import RLlibCallback

import marl
from marl.algorithms import parts
from marl.envs import BatchedEnv, Observation, Step
from marl.envs.games import CueMatching


class Recording(torch.nn.Module):
    calls: ClassVar = []

    def __init__(self, agents, state_size, actions):
        super().__init__()
        self.sizes, self.scale = (agents, state_size, actions), torch.nn.Parameter(torch.ones(()))

    def forward(self, values, state, best, taken, present):
        self.calls.append((self.sizes, values.detach(), state, best.detach(), taken, present))
        return self.scale * values.sum(-1)


class Unsummed(torch.nn.Module):
    def __init__(self, agents, state_size):
        super().__init__()

    def forward(self, values, state):
        return values


def prefer_last(outputs, rows):
    return {"push": -100 * outputs.log_softmax(-1)[..., -1].mean(), "rows": rows["acted"].sum()}


def named_value(outputs, rows):
    return {"value": outputs.mean().detach()}


def named_lr(outputs, rows):
    return {"lr": outputs.mean()}


def bare_term(outputs, rows):
    return outputs.mean()


class Drifting(parts.PPOObjective):
    def __init__(self, actor, group, settings):
        super().__init__(actor, group, settings)
        self.drift = torch.nn.Parameter(torch.zeros(()))

    def loss(self, actor, rows, env_steps=0):
        loss, metrics = super().loss(actor, rows, env_steps)
        return loss - self.drift, metrics | {"drift": self.drift.detach().clone()}


Drifter = marl.register_algorithm("drifter", based_on="ppo", objective=Drifting)


class Relay(BatchedEnv):
    """Each of two agents sees a cue, and is paid for naming the other's. Without talking, they earn 0.5."""

    possible_agents, observation_space, action_space = ("a", "b"), spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def __init__(self):
        self.num_envs = marl.context().num_envs
        self.cues = np.zeros((self.num_envs, 2), int)

    def reset(self, indices, seeds):
        self.cues[indices] = [np.random.default_rng(seed).integers(2, size=2) for seed in seeds]
        return Observation(np.eye(2)[self.cues[indices]])

    def step(self, actions):
        right, ended = actions.reshape(-1, 2) == self.cues[:, ::-1], np.ones(self.num_envs, bool)
        return Step(Observation(np.eye(2)[self.cues]), right.mean(1), ended, ~ended)


class Attending(parts.SharedNetwork):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.project = torch.nn.Linear(self.head.in_features, 3 * self.head.in_features)

    def features(self, rows):
        own = super().features(rows)
        query, key, value = self.project(own).chunk(3, -1)
        scores = (query @ key.mT / own.shape[-1]).where(rows["present"].unsqueeze(-2), -1e9)
        return torch.relu(own + scores.softmax(-1) @ value)


class AttendingActor(parts.StochasticActor):
    network_class = Attending


Attentive = marl.register_algorithm("attentive", based_on="mappo", actor=AttendingActor)


class Peeking(parts.Policy):
    """Written from scratch: each agent reads the next one's observation, and stores what it read."""

    def __init__(self, group, architecture):
        super().__init__(group, architecture)
        self.scores = torch.nn.Linear(group.obs_size, group.choices)

    def act(self, obs, memory, generator):
        heard = obs["obs"].roll(1, 1)
        scores = self.scores(heard)
        actions = (scores + generator.gumbel(scores) if generator else scores).argmax(-1, keepdim=True)
        return parts.Decision(actions, memory, {"heard": heard})


class Reinforce(parts.Objective):
    def loss(self, actor, rows, env_steps=0):
        log_prob = actor.scores(rows["heard"]).log_softmax(-1).gather(-1, rows["action"])[..., 0]
        return -parts.masked_mean(log_prob * (rows["reward"] - 0.5), rows["acted"]), {}


Peeker = marl.register_algorithm("peeker", based_on="ppo", actor=Peeking, objective=Reinforce)


class Whole(parts.QObjective):
    def loss(self, actor, rows, env_steps=0):
        return actor.network(rows).square().mean(), {}


Forgetful = marl.register_algorithm("forgetful", based_on="dqn", objective=Whole)


class MarkedLearner(parts.OnPolicyLearner):
    def learn(self, name, stream):
        super().learn(name, stream)
        self.statistics["marked"] = 1


class Logging(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger, **_):
        metrics_logger.log_value("steps", len(episode), reduce="mean")

    def on_train_result(self, *, result, **_):
        result["distance"] = np.float32(abs(result["training_iteration"] - 2))


class Pennies(Env):
    """For three steps, the matcher gains where both show the same side, and the other loses as much."""

    observation_space = spaces.Dict(dict.fromkeys(["matcher", "other"], spaces.Discrete(4)))
    action_space = spaces.Dict(dict.fromkeys(["matcher", "other"], spaces.Discrete(2)))

    def reset(self, seed=None, options=None):
        self.time = 0
        return {"matcher": 0, "other": 0}, {}

    def step(self, actions):
        self.time += 1
        won = 1.0 if actions["matcher"] == actions["other"] else -1.0
        seen = dict.fromkeys(actions, self.time)
        return seen, {"matcher": won, "other": -won}, False, self.time == 3, {}


class Sized(CueMatching):
    def reset(self, seed=None, options=None):
        self._steps = options.pop("steps")
        return super().reset(seed)


class LateMetric(Sized):
    episodes = 0

    def step(self, actions):
        *results, infos = super().step(actions)
        self.episodes += not self.agents
        late = {"metrics": {"late": float(self.episodes)}} if self.episodes > 100 else {}
        return *results, {agent: info | late for agent, info in infos.items()}


class Optionless(CueMatching):
    def reset(self, seed=None):
        return super().reset(seed)


class BatchedSized(BatchedEnv):
    possible_agents, observation_space, action_space = ("one",), spaces.Box(0, 9), spaces.Discrete(2)

    def __init__(self):
        self.num_envs = marl.context().num_envs
        self.left = np.zeros(self.num_envs)

    def reset(self, indices, seeds, options):
        self.left[indices] = options["steps"]
        return Observation(self.left[indices, None, None])

    def step(self, actions):
        self.left -= 1
        never = np.zeros(self.num_envs, bool)
        return Step(Observation(self.left[:, None, None]), np.ones(self.num_envs), self.left == 0, never)
