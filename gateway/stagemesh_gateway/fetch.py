"""The bytes behind a media URL. Only data: URLs and public http(s) addresses are read."""

import base64
import ipaddress
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

from stagemesh.errors import RequestError
from stagemesh.settings import MB, Settings
from stagemesh_gateway import budget

TIMEOUT = 20
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


def is_allowed(host: str, exceptions: Sequence[Network]) -> bool:
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address):  # several forms of IPv6 address lead to an IPv4 one
        translated = ipaddress.IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    site_local = isinstance(address, ipaddress.IPv6Address) and address.is_site_local
    public = address.is_global and not (address.is_multicast or address.is_reserved or site_local)
    return public or any(address in network for network in exceptions)


def from_base64(data: str | bytes, param: str) -> bytes:
    """Takes line breaks, the URL-safe alphabet and missing padding, as tools write them."""
    try:
        raw = b"".join((data.encode() if isinstance(data, str) else data).split()).rstrip(b"=")
        return base64.b64decode(raw + b"=" * (-len(raw) % 4), b"-_", validate=True)
    except ValueError:
        raise RequestError(f"`{param}` is not valid base64.", param) from None


class Fetcher:
    """For one request, whose downloads together may be as large as a body."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._left = settings, settings.max_body_mb * MB

    async def __call__(self, url: str, param: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            header, _, data = url.partition(",")
            raw = unquote_to_bytes(data)
            return from_base64(raw, param) if header.lower().endswith(";base64") else raw
        if scheme not in ("http", "https"):
            raise RequestError("A media URL must start with data:, http: or https:.", param)
        return await self._download(url, param)

    async def _download(self, url: str, param: str) -> bytes:
        import aiohttp  # on first use: it would add a fifth to the gateway's start-up

        def open_socket(info: tuple[Any, ...]) -> socket.socket:
            # The check is on the address about to be dialled, so it covers redirects and a name that changes.
            family, kind, protocol, _, address = info
            if not is_allowed(address[0], self._settings.media_networks):
                raise PermissionError(13, "it is a private, loopback or link-local address")
            return socket.socket(family, kind, protocol)

        connector, pieces = aiohttp.TCPConnector(socket_factory=open_socket), []
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(TIMEOUT)) as session,
                session.get(url, max_redirects=5, raise_for_status=True) as response,
            ):
                async for piece in response.content.iter_any():
                    budget.charge(2 * len(piece))
                    pieces.append(piece)
                    self._left -= len(piece)
                    if self._left < 0:
                        raise RequestError(
                            f"The media is over the limit of {self._settings.max_body_mb} MB.", param, 413
                        )
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise RequestError(f"Cannot fetch the media URL: {str(error) or 'it timed out'}", param) from None
        return b"".join(pieces)
