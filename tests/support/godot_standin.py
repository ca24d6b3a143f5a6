"""Plays the part of a Godot build with the Godot RL Agents plugin, with the quirks seen in real ones.

Each agent sees a bit and earns 1 for repeating it. An episode of arena k lasts `length + k * stagger` steps.
The game restarts arenas itself, ignores `reset`, and dials once. It notes its arguments in launches.jsonl.
"""

import json
import os
import random
import socket
import sys
import time

flags = {word.lstrip("-").partition("=")[0]: word.partition("=")[2] for word in sys.argv[1:]}
with open("launches.jsonl", "a") as file:
    print(json.dumps({"pid": os.getpid(), "argv": sys.argv[1:], **flags}), file=file)
ARENAS, LENGTH, STAGGER = (int(flags.get(k, v)) for k, v in (("arenas", 1), ("length", 5), ("stagger", 0)))
POLICIES = flags.get("policies", "shared_policy").split(",")
HEIGHT, WIDTH = 6, 8
SEED, FAULT = int(flags.get("env_seed", 1)), flags.get("fault")
random.seed(SEED)
ages, bits, steps = [0] * ARENAS, [], 0


def observation_space(policy):
    space = {"obs": {"size": [5 if policy == "pilot" else 4], "space": "box"}}
    if FAULT == "repeated":
        space["others"] = {"space": "repeated", "max_length": 3}
    return space | ({"eye_2d": {"size": [3, HEIGHT, WIDTH], "space": "box"}} if "camera" in flags else {})


def action_space(policy):
    throttle = {"throttle": {"size": 2, "action_type": "continuous"}} if policy == "pilot" else {}
    return throttle | {"say": {"size": 2, "action_type": "discrete"}}


def observe():
    bits[:] = [random.randrange(2) for _ in POLICIES * ARENAS]
    seen = []
    for index, policy in enumerate(POLICIES * ARENAS):
        arena = index // len(POLICIES)
        seen.append({"obs": [bits[index], arena, ages[arena], SEED % 100, *[0] * (policy == "pilot")]})
        if "camera" in flags:  # declared channels first, and sent channels last
            if "headless" in flags or not os.environ.get("DISPLAY"):
                sys.exit("Cannot call method 'get_data' on a null value.")
            frame = steps * int(flags.get("action_repeat", 1)) // int(flags.get("speedup", 8))
            pixels = ([y, x, frame % 256, 255] for y in range(HEIGHT) for x in range(WIDTH))
            seen[-1]["eye_2d"] = b"".join(bytes(each[: int(flags["camera"])]) for each in pixels).hex()
    return seen


def step(actions):
    global steps
    steps, size = steps + 1, len(POLICIES)
    assert [set(each) for each in actions] == [set(action_space(each)) for each in POLICIES * ARENAS]
    rewards, dones = [float(action["say"] == bit) for action, bit in zip(actions, bits, strict=True)], []
    for arena in range(ARENAS):
        ages[arena] += 1
        is_over = ages[arena] == LENGTH + arena * STAGGER or (steps == 1 and "reset_ends" in flags)
        dones += [ages[arena] == 2] + [is_over] * (size - 1) if "first_dies" in flags else [is_over] * size
        ages[arena] *= not is_over
    reply = {"type": "step", "obs": observe(), "reward": rewards, "done": dones}
    infos = [
        {"is_success": True, "TimeLimit.truncated": "says_late" in flags} if each else {} for each in dones
    ]
    return reply if "old" in flags else reply | {"info": infos}


def send(message):
    if steps == 3 and FAULT == "nan":
        message["obs"][0]["obs"][0] = float("nan")
    if steps == 3 and FAULT in ("short", "keyless", "few"):
        message["obs"][:1] = {"short": [{"obs": [1]}], "keyless": [{}], "few": []}[FAULT]
    text = json.dumps(message, separators=(",", ":")).replace("NaN", "nan").encode()
    text = b"<html>" if steps == 3 and FAULT == "garbage" else text
    line.sendall((2**31 if steps == 3 and FAULT == "huge" else len(text)).to_bytes(4, "little") + text)


def describe():
    agents = POLICIES * ARENAS
    about = {
        "observation_space": [*map(observation_space, agents)],
        "action_space": [*map(action_space, agents)],
    }
    if "old" in flags:  # one space for all, and no policy names
        return {"type": "env_info", "n_agents": len(agents)} | {key: each[0] for key, each in about.items()}
    return {"type": "env_info", "n_agents": len(agents), "agent_policy_names": agents} | about


if FAULT == "human":  # its Sync node is not set to train
    time.sleep(60)
line = socket.create_connection(("127.0.0.1", int(flags.get("port", 11008))))
reader = line.makefile("rb")
if FAULT == "mute":
    time.sleep(60)
while header := reader.read(4):
    order = json.loads(reader.read(int.from_bytes(header, "little")))
    if order["type"] == "handshake":
        assert (order["major_version"], order["minor_version"]) == ("0", "7")
    elif order["type"] == "env_info":
        send({"type": "env_info"} if FAULT == "nameless" else describe())
    elif order["type"] == "reset":
        send({"type": "reset", "obs": observe()})
    elif order["type"] == "action":
        send(step(order["action"]))
    else:
        break
