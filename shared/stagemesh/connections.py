"""The gateway's listening socket, and room for its clients."""

import resource
import socket

from stagemesh.errors import SetupError
from stagemesh.settings import Settings


def listen(settings: Settings, shared: bool = False) -> socket.socket:
    """The kernel deals connections out among the processes that have a `shared` port."""
    family = socket.AF_INET6 if (six := ":" in settings.host) else socket.AF_INET
    try:
        address = settings.host, settings.port
        return socket.create_server(address, family=family, backlog=4096, reuse_port=shared, dualstack_ipv6=six)
    except OSError as error:
        raise SetupError(f"cannot listen on {settings.url}: {error.strerror}; choose another --port") from None


def allow_many() -> None:
    """A process often starts with a limit of 1,024 open files, which it may raise."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
