"""Speaks just enough UnrealCV to answer each request after the seconds that it names."""

import socket
import struct
import sys
import time

connection, _ = socket.create_server(("127.0.0.1", int(sys.argv[1]))).accept()
connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
incoming, reply = connection.makefile("rb"), b"connected to slow"
while True:
    connection.sendall(struct.pack("<II", 0x9E2B83C1, len(reply)) + reply)
    if not (header := incoming.read(8)):
        break
    id, _, seconds = incoming.read(struct.unpack("<II", header)[1]).partition(b":")
    reply = id + b":ok"
    time.sleep(float(seconds))
