"""Renders the README's picture with the bundled simulator: `python docs/picture.py`."""

from pathlib import Path

import cv2
import numpy as np

import marl
from marl.simulators import UnrealCVClient, decode_image

VIEWS = [("-520 0 260", "-19 0 0"), ("260 450 260", "-19 -120 0"), ("260 -450 260", "-19 120 0")]

with marl.Simulator(["marl-crowd-sim", "-cvport", "{port}"]) as simulator:
    client = UnrealCVClient(simulator.port)
    client.request_batch(["vset /crowd/reset 3 12", "vset /camera/0/size 900 600", "vset /camera/0/fov 75"])
    client.request_batch(["vset /action/game/step"] * 20)
    frames = []
    for location, rotation in VIEWS:
        client.request_batch([f"vset /camera/0/location {location}", f"vset /camera/0/rotation {rotation}"])
        frames.append(decode_image(client.request("vget /camera/0/lit bmp"))[..., :3])
picture = np.hstack([np.pad(frame, [(0, 0), (6, 6), (0, 0)], constant_values=255) for frame in frames])
picture = cv2.resize(picture, None, fx=1 / 3, fy=1 / 3, interpolation=cv2.INTER_AREA)
cv2.imwrite(str(Path(__file__).parent / "images/crowd.jpg"), picture, [cv2.IMWRITE_JPEG_QUALITY, 90])
