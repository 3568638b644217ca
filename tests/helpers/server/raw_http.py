"""Clients that do what no HTTP library does: stop halfway, or never read."""

import http.client
import json
import select
import socket
from contextlib import suppress


def connect(url, window=None):
    """A small `window` makes the server's writes wait soon."""
    connection = socket.socket()
    if window:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", int(str(url).rstrip("/").removesuffix("/v1").rpartition(":")[2])))
    return connection


def head(route, length, key="none"):
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {key}\r\nContent-Length: {length}\r\n\r\n".encode()


def post(connection, route, body, key="none", missing=0):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.sendall(head(route, len(data), key))
    connection.sendall(memoryview(data)[: len(data) - missing])
    return connection


def response(connection):
    (made := http.client.HTTPResponse(connection)).begin()
    return made


def events(connection):
    return [json.loads(line[6:]) for line in response(connection) if line.startswith(b"data: {")]


def has_news(connection):
    """Whether the server has answered or hung up."""
    (poll := select.poll()).register(connection, select.POLLIN)
    return bool(poll.poll(0))


def wait_for_close(connection):
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
