"""Small games whose best return is known. Each may show a clock, and be cut at its last step or end."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Game(ParallelEnv):
    """Each agent sees a cue, one-hot. The team earns the share of agents that name theirs."""

    size, steps, cues, best, continuous = 2, 5, 4, 5, False

    def __init__(self, clock=False, cut=True):
        self.metadata, self.clock, self.cut = {}, clock, cut
        self.possible_agents = [f"agent_{index}" for index in range(self.size)]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.cues + 1,))

    def action_space(self, agent):
        return spaces.Discrete(self.cues)

    def reset(self, seed=None, options=None):
        self.random, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        self.shown = dict.fromkeys(self.agents, 0)
        self.deal()
        return self.observe(self.agents), self.infos(self.agents)

    def step(self, actions):
        rewards = self.pay(actions)
        if not isinstance(rewards, dict):
            rewards = dict.fromkeys(actions, float(rewards))
        self.time += 1
        self.deal()
        last, agents = self.time == self.steps, self.agents
        self.agents = [] if last else agents
        ends = dict.fromkeys(agents, last and not self.cut), dict.fromkeys(agents, last and self.cut)
        return self.observe(agents), rewards, *ends, self.infos(agents)

    def observe(self, agents):
        seen = np.eye(self.cues + 1, dtype=np.float32)[[self.shown[agent] for agent in agents]]
        seen[:, -1] = self.clock * self.time / self.steps
        return dict(zip(agents, seen, strict=True))

    def infos(self, agents):
        return {agent: {} for agent in agents}

    def deal(self):
        self.shown |= zip(self.agents, self.random.integers(self.cues, size=self.size).tolist(), strict=False)

    def hits(self, actions):
        return [action == self.shown[agent] for agent, action in actions.items()]

    def pay(self, actions):
        return sum(self.hits(actions)) / len(actions)


class Cues(Game):
    size = 3


class Together(Game):
    """Paid only when both are right."""

    def pay(self, actions):
        return all(self.hits(actions))


class Costs(Game):
    """Every reward is negative."""

    best = -5

    def pay(self, actions):
        return super().pay(actions) - 2


class Masked(Game):
    """One wrong answer is illegal."""

    def infos(self, agents):
        return {
            agent: {"action_mask": np.arange(self.cues) != (self.shown[agent] + 1) % 4} for agent in agents
        }


class Roles(Game):
    """Both see the same, and are paid for different actions."""

    cues = 2

    def deal(self):
        pass

    def pay(self, actions):
        return len(set(actions.values())) == 2


class Corridor(Game):
    """Each agent walks a corridor of its own. The end pays 1, and puts it back at the start."""

    steps, best = 12, 3

    def action_space(self, agent):
        return spaces.Discrete(2)

    def deal(self):
        pass

    def pay(self, actions):
        places = {agent: max(self.shown[agent] + 2 * action - 1, 0) for agent, action in actions.items()}
        self.shown = {agent: place % self.cues for agent, place in places.items()}
        return sum(place == self.cues for place in places.values()) / len(places)


class Ladder(Corridor):
    """Action 0 waits and action 1 climbs. The game ends and pays 1 once both agents are at the top."""

    steps, best = 40, 1

    def pay(self, actions):
        self.shown = {agent: min(self.shown[agent] + up, self.cues - 1) for agent, up in actions.items()}
        return min(self.shown.values()) == self.cues - 1

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        if any(rewards.values()):
            self.agents, terminations = [], dict.fromkeys(terminations, True)
        return observations, rewards, terminations, truncations, infos


class Sowing(Corridor):
    """Action 0 pays 0.3 at once. Action 1 pays nothing, and then 2 at the next step."""

    cues, steps, best = 2, 6, 6

    def pay(self, actions):
        earned = [2 if self.shown[agent] else 0.3 * (action == 0) for agent, action in actions.items()]
        self.shown = {agent: int(action == 1 and not self.shown[agent]) for agent, action in actions.items()}
        return sum(earned) / len(earned)


class Survival(Game):
    """Right answers pay the agents 1 and 0.2. The second dies of a wrong one."""

    cues, best = 2, 3

    def pay(self, actions):
        hits = dict(zip(actions, self.hits(actions), strict=True))
        self.agents = [agent for agent in actions if hits[agent] or agent == "agent_0"]
        return {agent: hit * (1.0 if agent == "agent_0" else 0.2) for agent, hit in hits.items()}


class Turns(Game):
    """The agents take turns of `turn` steps. One is paid for its last answer only as its next turn begins."""

    cues, turn, steps, best = 2, 1, 8, 7

    def reset(self, seed=None, options=None):
        self.owed = {}
        return super().reset(seed)

    def deal(self):
        self.agents = [self.possible_agents[self.time // self.turn % 2]]
        super().deal()

    def pay(self, actions):
        self.owed |= zip(actions, self.hits(actions), strict=True)
        due = self.possible_agents[(self.time + 1) // self.turn % 2]
        paid = due not in actions and self.owed.pop(due, False)
        return dict.fromkeys(self.possible_agents, float(paid))


class Pointing(Game):
    """An action is a number, paid by its nearness to the cue."""

    continuous = True

    def action_space(self, agent):
        return spaces.Box(-1, self.cues, (1,))

    def pay(self, actions):
        return np.mean([1 - min((action[0] - self.shown[a]) ** 2, 4) for a, action in actions.items()])


class LongRecall(Game):
    """The cue shows at the first step, and is asked for 40 steps later. Without memory the best is 0.25."""

    steps, best = 41, 1

    def deal(self):
        if not self.time:
            super().deal()

    def observe(self, agents):
        seen = super().observe(agents)
        for row in seen.values():
            row[:-1] *= self.time == 0
            row[-1] = self.time == self.steps - 1
        return seen

    def pay(self, actions):
        return super().pay(actions) * (self.time == self.steps - 1)


GAMES = [Cues, Together, Costs, Masked, Roles, Corridor, Sowing, Survival, Turns, Pointing]
