"""A stand-in for Unreal that starts at once. Like Unreal, it serves one client and no second."""

import os
import socket
import struct
import sys

connection, _ = socket.create_server(("127.0.0.1", int(sys.argv[1]))).accept()
connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
incoming = connection.makefile("rb")
facts = {
    "pid": os.getpid(),
    "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"),
    "arguments": " ".join(sys.argv[2:]),
}


def send(text):
    connection.sendall(struct.pack("<II", 0x9E2B83C1, len(text.encode())) + text.encode())


send("connected to echo")
while header := incoming.read(8):
    id, command = incoming.read(struct.unpack("<II", header)[1]).decode().split(":", 1)
    send(f"{id}:{facts.get(command, command)}")
