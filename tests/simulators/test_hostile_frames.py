"""Both ends of UnrealCV, on frames that are cut short, too large or garbled."""

import io
import socket
import threading
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marl.binaries.crowd_sim.commands import Scene
from marl.binaries.crowd_sim.server import MAX_COMMAND, serve
from marl.errors import UnrealCVError
from marl.simulators import UnrealCVClient, decode_image
from marl.simulators.images import BMP_HEADER, plugin_bmp_header
from marl.simulators.protocol import HEADER, MAGIC, MAX_PAYLOAD, FrameReader, frame


def spoiled(whole):
    cut = st.integers(0, len(whole) - 1).map(lambda end: whole[:end])
    garbled = st.tuples(st.integers(0, len(whole) - 1), st.binary(min_size=1, max_size=4)).map(
        lambda at: whole[: at[0]] + at[1] + whole[at[0] + len(at[1]) :]
    )
    return cut | garbled | st.binary(max_size=40)


def oversized(limit):
    return st.integers(limit + 1, 2**32 - 1).map(lambda size: HEADER.pack(MAGIC, size) + b"0:x")


@given(st.lists(st.binary(max_size=300), max_size=5), st.integers(1, 50))
def test_frames_survive_any_chunking(payloads, chunk):
    sent = io.BytesIO(b"".join(map(frame, payloads)))

    class Trickle:
        def recv_into(self, buffer):
            return sent.readinto(buffer[:chunk])

    reader = FrameReader(Trickle())
    assert [bytes(reader.read()) for _ in payloads] == payloads


@given(spoiled(frame(b"0:90.0")) | oversized(MAX_PAYLOAD))
def test_the_client_gives_a_clear_error_or_just_what_was_sent(reply):
    def answer():
        with listener.accept()[0] as connection:
            connection.sendall(frame(b"connected to test"))
            FrameReader(connection).read()
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer).start()
        with UnrealCVClient(listener.getsockname()[1]) as client:
            try:
                body = client.request("vget /camera/0/fov")
            except UnrealCVError as error:
                assert any(
                    text in str(error) for text in ("closed", "does not speak", "limit is", "an id that")
                )
            else:
                assert reply.startswith(frame(b"0:", body.encode() if isinstance(body, str) else body))


@given(spoiled(frame(b"7:vset /camera/0/fov 80")) | oversized(MAX_COMMAND) | st.binary().map(frame))
def test_the_server_answers_or_hangs_up_with_a_reason(request):
    scene = Scene(1, 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        with client, listener.accept()[0] as connection:
            client.sendall(request)
            client.shutdown(socket.SHUT_WR)
            with pytest.raises((UnrealCVError, ConnectionError), match=r"closed|does not speak|limit is"):
                serve(scene, connection)
    assert 0 < float(scene.execute("vget /camera/0/fov")) < 180


WORDS = ["nan", "inf", "-1", "0", "1e-05", "99999999999", "5", "bmp", "png", "npy", "\x00", "é", ""]
PATHS = ["/camera/0/size", "/camera/0/location", "/camera/0/rotation", "/camera/0/fov", "/camera/9/lit"]
PATHS += ["/crowd/reset", "/camera/0/depth", "/object/person_5/color", "/human/person_x/3d_keypoint", "/"]


@given(
    st.sampled_from(["vset", "vget", "vbatch"]),
    st.sampled_from(PATHS),
    st.lists(st.sampled_from(WORDS), max_size=4),
)
def test_no_command_breaks_the_scene(verb, path, words):
    scene = Scene(1, 0)
    scene.execute("vset /camera/0/size 8 8")
    assert scene.execute(" ".join([verb, path, *words]))
    assert decode_image(b"".join(scene.execute("vget /camera/0/lit bmp"))).ndim == 3


def images():
    pixels, saved = np.arange(48, dtype=np.uint8).reshape(3, 4, 4), io.BytesIO()
    np.save(saved, pixels)
    return [
        plugin_bmp_header(4, 3)[: BMP_HEADER.size] + pixels.tobytes(),
        cv2.imencode(".png", pixels)[1].tobytes(),
        saved.getvalue(),
    ]


@pytest.mark.filterwarnings("ignore")
@given(st.one_of(*map(spoiled, images())))
def test_a_spoiled_image_is_an_error_or_an_array(reply):
    with suppress(UnrealCVError):
        assert isinstance(decode_image(reply), np.ndarray)
