"""Small programs that the tests run, in a sandbox and out of one. Each function gives a shell command."""

import shlex

from network.world import python

_SOCKET = """
import errno, socket, sys
greeting, where, *port = sys.argv[1:]
if port:
    family, address = socket.AF_INET6 if ":" in where else socket.AF_INET, (where, int(port[0]))
else:
    family, address = socket.AF_UNIX, where.replace("@", "\\0")
stream = socket.socket(family)
"""
_GREET = """
stream.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
if where != "unbound":
    stream.bind(address)
stream.listen()
sys.stdout.write(f"{stream.getsockname()[1] if port else 'ready'}\\n")
while True:
    with stream.accept()[0] as client:
        client.sendall(greeting.encode())
"""
_HEAR = """
stream.settimeout(20)
try:
    stream.connect(address)
except socket.gaierror:
    sys.exit("unknown name")
except OSError as error:
    sys.exit(f"connect: {errno.errorcode.get(error.errno)}")
print(stream.recv(100).decode() or sys.exit("closed"))
"""


def greet(greeting, where, *port):
    """Listens, prints its port, and greets each client. With no port it is a unix socket, and `@` makes it abstract."""
    return python(_SOCKET + _GREET, greeting, where, *port)


def hear(where, *port):
    """Prints a server's greeting, or fails and says at which step."""
    return python(_SOCKET + _HEAR, "", where, *port)


def fetch(url):
    """Node 20's `fetch` knows nothing of proxies."""
    return shlex.join(["node", "-e", "fetch(process.argv[1]).then(reply => reply.text()).then(console.log)", url])


def direct(command):
    """The command with no proxy variables."""
    return f"unset $(compgen -e | grep -i proxy); {command}"


def with_variables(command):
    return command


ROUTES = [direct, with_variables]
