"""Plays the part of a Unity build, over real gRPC. It follows ML-Agents' C# source, and is not Unity.

Each area has a group of two agents, who see a cue. At each tick the group earns 1 for each member whose last
answer was right, times the parameter `prize`. Rewards wait for an agent's next report. An episode lasts 6
ticks and is then interrupted. A reset does not reach that timer. It notes its launches in launches.jsonl.
"""

import argparse
import io
import json
import os
import random
import struct
import sys
import uuid
from itertools import count

import grpc
from mlagents_envs.communicator_objects import command_pb2, observation_pb2
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from PIL import Image

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--mlagents-port")
parser.add_argument("--areas", type=int, default=1)
parser.add_argument("--period", type=int, default=1)  # ticks between decisions; each area has its own phase
for flag in ("--camera", "--hybrid", "--dies", "--apart", "-nographics"):
    parser.add_argument(flag, action="store_true")
flags, _ = parser.parse_known_args()
BEHAVIOUR, LENGTH, PARAMETERS = "Team?team=0", 6, uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
ids, parameters = count(), {"prize": 1.0}


class Agent:
    def __init__(self, area, place):
        self.area, self.place, self.id = area, place, next(ids)
        self.cue, self.is_right, self.owed, self.is_alive = 0, False, 0.0, True

    def report(self, done=False, late=False):
        self.cue = random.randrange(2)
        info = out.unity_output.rl_output.agentInfos[BEHAVIOUR].value.add(
            id=self.id, group_id=self.area + 1, group_reward=self.owed, done=done, max_step_reached=late
        )
        info.reward, self.owed = -0.5 * (done and not late), 0.0
        info.action_mask.extend([True, False, False])  # True forbids
        info.observations.add(shape=[3]).float_data.data.extend([self.cue, self.area, ages[self.area]])
        if flags.camera:
            picture, png = Image.new("RGB", (8, 6)), io.BytesIO()
            if not flags.nographics:
                picture.putdata([(y, x, 200) for y in range(6) for x in range(8)])
            picture.save(png, "PNG")
            info.observations.add(
                shape=[3, 6, 8], compression_type=observation_pb2.PNG, compressed_data=png.getvalue()
            )


def message():
    made = UnityMessageProto()
    made.header.status = 200
    return made


def read_parameters(data):
    while data:
        channel, (size,) = uuid.UUID(bytes_le=data[:16]), struct.unpack("<i", data[16:20])
        body, data = data[20 : 20 + size], data[20 + size :]
        if channel == PARAMETERS:
            parameters[body[4:-8].decode()] = struct.unpack("<f", body[-4:])[0]


def advance():
    for area, team in enumerate(teams):
        ages[area] += any(agent in begun for agent in team)
        prize = parameters["prize"] * sum(agent.is_right and agent.is_alive for agent in team)
        for agent in team:
            agent.owed += prize * agent.is_alive
        if flags.dies and ages[area] == 2:  # it is disabled, and comes back under a new id
            team[0].report(done=True)
            team[0].is_alive = False
        if ages[area] == LENGTH:
            for agent in team:
                if agent.is_alive:
                    agent.report(done=True, late=True)
                agent.is_right = False
                begun.discard(agent)
            teams[area], ages[area] = [each if each.is_alive else Agent(area, each.place) for each in team], 0


def ask():
    due = [a for team in teams for a in team if (tick - a.area - flags.apart * a.place) % flags.period == 0]
    asking = [agent for agent in due if agent.is_alive]
    for agent in asking:
        agent.report()
    begun.update(asking)
    return asking


trainer = UnityToExternalProtoStub(grpc.insecure_channel(f"127.0.0.1:{flags.mlagents_port}"))
hello = message()
hello.unity_output.rl_initialization_output.communication_version = "1.5.0"
hello.unity_output.rl_initialization_output.capabilities.baseRLCapabilities = True
seed = trainer.Exchange(hello).unity_input.rl_initialization_input.seed
random.seed(seed)
with open("launches.jsonl", "a") as file:
    print(json.dumps({"pid": os.getpid(), "argv": sys.argv[1:], "seed": seed}), file=file)
teams = [[Agent(area, place) for place in range(2)] for area in range(flags.areas)]
ages, begun, asking, tick, is_announced = [0] * flags.areas, set(), [], 0, False
order = trainer.Exchange(message())
while order.header.status == 200:
    out, given = message(), order.unity_input.rl_input
    read_parameters(given.side_channel)
    if given.command == command_pb2.RESET:
        asking = ask()
    else:
        for agent, action in zip(asking, given.agent_actions[BEHAVIOUR].value, strict=True):
            assert action.discrete_actions[0] != 0 and len(action.continuous_actions) == 2 * flags.hybrid
            agent.is_right = action.discrete_actions[0] == agent.cue + 1
    while not out.unity_output.rl_output.agentInfos:  # a tick in which nobody reports sends nothing
        tick += 1
        advance()
        asking = ask()
    if not is_announced:  # a behaviour is described beside its first observations
        spec = out.unity_output.rl_initialization_output.brain_parameters.add(
            brain_name=BEHAVIOUR
        ).action_spec
        spec.num_discrete_actions, spec.num_continuous_actions, is_announced = 1, 2 * flags.hybrid, True
        spec.discrete_branch_sizes.append(3)
    order = trainer.Exchange(out)
