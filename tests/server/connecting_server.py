"""Tools that make their own sockets. The first argument is the two hosts to declare."""

import asyncio
import contextlib
import ctypes
import socket
import struct
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from safemcp import CommandLine

first, second = sys.argv.pop(1).split(",")
server = CommandLine("connecting", "", hosts=True, directories=False).server()


def with_urllib(url):
    with urllib.request.urlopen(url, timeout=20) as response:
        return response.read().decode()


def with_requests(url):
    import requests

    return requests.get(url, timeout=20).text


async def with_aiohttp(url):
    import aiohttp

    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return await response.text()


def exchange(stream):
    stream.sendall(b"GET / HTTP/1.0\r\n\r\n")
    with stream.makefile() as answer:
        return answer.read().partition("\n\n")[2]


def with_socket(url):
    with socket.socket() as stream:
        stream.connect((urlsplit(url).hostname, urlsplit(url).port))
        return exchange(stream)


async def with_asyncio(url):
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
    with contextlib.closing(writer):
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        return (await reader.read()).decode().partition("\r\n\r\n")[2]


def with_c(url):
    """As a database driver does, out of Python's sight."""
    where = urlsplit(url)
    address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", where.port, socket.inet_aton(where.hostname))
    with socket.socket() as stream:
        if ctypes.CDLL(None, use_errno=True).connect(stream.fileno(), address, len(address)):
            raise OSError(ctypes.get_errno(), "not connected")
        return exchange(stream)


def with_thread(url):
    with ThreadPoolExecutor() as pool:
        return pool.submit(with_urllib, url).result()


async def get(library: str, url: str) -> str:
    function = globals()[f"with_{library}"]
    return await (function(url) if asyncio.iscoroutinefunction(function) else asyncio.to_thread(function, url))


@server.tool(hosts=[first], sockets=True)
def plain(url: str) -> str:
    return with_urllib(url)


server.tool(name="first", hosts=[first])(get)
server.tool(name="second", hosts=[second])(get)
server.tool(name="isolated", hosts=[first], isolated=True)(get)
server.tool(name="offline")(get)
server.run()
