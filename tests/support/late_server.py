"""An echo server that is late in the plugin's ways: `PORT GREETING_S FIRST_REPLY_S [SOCKET]`.

With SOCKET it moves there, after a moment, when its first client has gone. It never answers `hang`.
"""

import socket
import struct
import sys
import time

port, greeting_s, first_reply_s, *unix = sys.argv[1:]
delays = {"greeting": float(greeting_s), "reply": float(first_reply_s)}


def serve_one(listener):
    def send(payload, kind):
        time.sleep(delays.pop(kind, 0))
        connection.sendall(struct.pack("<II", 0x9E2B83C1, len(payload)) + payload)

    with listener.accept()[0] as connection, connection.makefile("rb") as incoming:
        send(b"connected to late", "greeting")
        while header := incoming.read(8):
            request = incoming.read(struct.unpack("<II", header)[1])
            if not request.endswith(b":hang"):
                send(request, "reply")


with socket.create_server(("127.0.0.1", int(port))) as first:
    serve_one(first)
for path in unix:
    time.sleep(0.2)
    with socket.create_server(path, family=socket.AF_UNIX) as later:
        while True:
            serve_one(later)
