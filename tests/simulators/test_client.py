import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from marl.errors import UnrealCVError
from marl.simulators import UnrealCVClient, decode_image
from marl.simulators.images import BMP_HEADER, plugin_bmp_header
from marl.simulators.protocol import HEADER, MAGIC, FrameReader, frame


@contextmanager
def client_of(answer, timeout_s=5):
    """`answer(id, command)` gives the raw bytes that the server sends back, or None to hang up."""

    def serve():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(frame(b"connected to test"))
            reader = FrameReader(connection)
            while (reply := answer(*bytes(reader.read()).split(b":", 1))) is not None:
                connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with UnrealCVClient(listener.getsockname()[1], timeout_s=timeout_s) as client:
            yield client


def echo(id, command):
    return frame(id, b":", command)


def test_long_batches_keep_their_order_and_fit_a_tick():
    seen, commands = [], [f"vget /thing/{index}" for index in range(70)]
    with client_of(lambda id, command: seen.append(command) or echo(id, command)) as client:
        assert client.request_batch(commands) == commands
        assert client.request_batch([]) == []
    assert [command for command in seen if b"vbatch" in command] == [b"vbatch 31", b"vbatch 31", b"vbatch 8"]


@pytest.mark.parametrize("sent_in_time", [0, 3, 12])
def test_a_late_reply_never_answers_the_next_request(sent_in_time):
    held = []

    def answer(id, command):
        if command == b"slow frame":
            held.append(echo(id, command)[sent_in_time:])
            return echo(id, command)[:sent_in_time]
        return held.pop() + echo(id, command)

    with client_of(answer, timeout_s=0.3) as client:
        with pytest.raises(TimeoutError, match="slow frame"):
            client.request("slow frame")
        client.timeout_s = 5
        assert client.request("next frame") == "next frame"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda id, command: echo(b"77", command), "id that no request has"),
        (lambda id, command: frame(b"no id"), "id that no request has"),
        (lambda id, command: b"HTTP/1.1 400 Bad", "does not speak UnrealCV"),
        (lambda id, command: HEADER.pack(MAGIC, 2**31), "the limit is"),
        (lambda id, command: echo(id, b"error Invalid sensor id"), "Invalid sensor id"),
        (lambda id, command: None, "closed the connection"),
    ],
)
def test_bad_replies_are_errors(answer, message):
    with client_of(answer) as client, pytest.raises(UnrealCVError, match=message):
        client.request("vget /camera/9/fov")


def test_images_stay_bytes_and_may_be_large():
    with client_of(lambda id, command: echo(id, b"a" * 3_000_000)) as client:
        assert client.request_batch(["vget /camera/0/lit bmp"] * 2) == [b"a" * 3_000_000] * 2


def test_ids_wrap_at_eight_digits():
    with client_of(lambda id, command: echo(id, id)) as client:
        client._next_id = 10**8 - 1
        assert [client.request("id"), client.request("id")] == ["99999999", "0"]


def test_a_cut_image_is_an_error():
    assert decode_image(plugin_bmp_header(2, 1)[: BMP_HEADER.size] + bytes(range(8))).tolist() == [
        [[0, 1, 2, 3], [4, 5, 6, 7]]
    ]
    with pytest.raises(UnrealCVError, match="not a whole image"):
        decode_image(plugin_bmp_header(200, 100)[: BMP_HEADER.size] + bytes(8))
