"""Large streams and bodies, which the proxy moves within the kernel. Not a byte may be lost, added or misframed."""

import errno
import http.client
import random
import socket
import threading

import pytest

import loopback
from proxy_harness import everything, get
from safemcp.core.egress import streams

BODY = random.Random(19).randbytes(6 << 20)


def answering(stack, *parts):
    def answer(stream):
        stream.recv(4096)
        for part in parts:
            stream.sendall(part)

    return stack.enter_context(loopback.tcp(answer))


def head(*headers):
    return "\r\n".join(["HTTP/1.1 200 OK", *headers, "", ""]).encode()


def fetch(stream, server, method="GET"):
    stream.sendall(f"{method} http://{server.host}/ HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    with http.client.HTTPResponse(stream, method=method) as response:
        response.begin()
        return response.read()


def no_descriptors():
    raise OSError(errno.EMFILE, "Too many open files")


@pytest.mark.parametrize("has_pipes", [True, False])
def test_a_tunnel_carries_every_byte_both_ways(start, stack, monkeypatch, has_pipes):
    def mirror(stream):
        while data := stream.recv(1 << 16):
            stream.sendall(data)

    server = stack.enter_context(loopback.tcp(mirror))
    stream = start(server.host).connect(target=["127.0.0.1", server.port])
    if not has_pipes:
        monkeypatch.setattr(streams.os, "pipe", no_descriptors)
    sender = threading.Thread(target=lambda: (stream.sendall(BODY), stream.shutdown(socket.SHUT_WR)))
    sender.start()
    assert everything(stream) == BODY
    sender.join()


def test_a_body_ends_at_its_length_and_the_next_request_is_decided(start, stack, echo):
    server = answering(stack, head(f"Content-Length: {len(BODY)}"), BODY + head("Content-Length: 6") + b"forged")
    stream = start(server.host).connect()
    assert fetch(stream, server) == BODY
    assert fetch(stream, server) == BODY
    assert b"safemcp" in fetch(stream, echo)
    assert (server.connections, echo.connections) == (2, 0)


@pytest.mark.parametrize("length", [len(BODY) + 1, 10**20 - 1])
def test_a_body_that_is_cut_short_ends_the_connection(start, stack, length):
    server = answering(stack, head(f"Content-Length: {length}"), BODY)
    proxy = start(server.host)
    stream = proxy.connect()
    stream.sendall(get(server.host).encode())
    assert everything(stream).partition(b"\r\n\r\n")[2] == BODY
    assert proxy.errors == []


def test_a_length_does_not_frame_what_is_chunked_or_has_no_body(start, stack):
    length = f"Content-Length: {len(BODY)}"
    chunked = answering(stack, head(length, "Transfer-Encoding: chunked"), b"2\r\nok\r\n0\r\n\r\n" + BODY[:1000])
    whole = answering(stack, head(length), BODY)
    stream = start(chunked.host, whole.host).connect()
    assert fetch(stream, chunked) == b"ok"
    assert fetch(stream, whole, "HEAD") == b""
    assert fetch(stream, whole) == BODY
