"""Scripts that play the small games well, and a way to record any script without a runner."""

import numpy as np

import marl


def cue(observations, infos):
    return {agent: int(seen[:-1].argmax()) for agent, seen in observations.items()}


def pointer(observations, infos):
    return {agent: np.float32([index]) for agent, index in cue(observations, infos).items()}


def spot(observations, infos):
    def quarter(camera):
        return int(camera.reshape(2, 8, 2, 8, -1).sum((1, 3, 4)).argmax())

    return {agent: quarter(seen["camera"]) for agent, seen in observations.items()}


def nonsense(observations, infos):
    return dict.fromkeys(observations, 17)


class Remembering:
    """Names the cue that its episode began with."""

    def reset(self):
        self.first = None

    def act(self, observations, infos):
        self.first = self.first or cue(observations, infos)
        return self.first


def write(folder, env, script=None, seeds=range(20)):
    """Records a script, or random play, as a user would."""
    spaces = [{id: of(id) for id in env.possible_agents} for of in (env.observation_space, env.action_space)]
    state = env.state if hasattr(env, "state_space") else lambda: None
    for index, space in enumerate(spaces[1].values()):
        space.seed(index)
    with marl.RecordingWriter(folder, *spaces, getattr(env, "state_space", None)) as writer:
        for seed in seeds:
            observations, infos = env.reset(seed=seed)
            writer.reset(observations, infos, state=state())
            while env.agents:
                seen = {id: observations[id] for id in env.agents}
                actions = script(seen, infos) if script else {id: spaces[1][id].sample() for id in seen}
                observations, *_, infos = results = env.step(actions)
                writer.step(actions, *results, state=state())
    return folder
