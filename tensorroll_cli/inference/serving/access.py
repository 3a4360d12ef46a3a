"""Where the server listens, and whom it answers."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from typing import Any

from ...runtime.errors import InputError
from .errors import RequestError

KEY_VARIABLE = "TENSORROLL_API_KEY"
_HOST_HEADER = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))(?::\d+)?")


class Access:
    def __init__(self, host: str, port: int, api_key: str | None) -> None:
        """Refuses to be open to other machines without a key. It binds nothing yet."""
        if not 0 <= port <= 65535:
            raise InputError(f"--port {port}: a port is a number up to 65535; give 0 for any that is free")
        try:
            addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(f"--host {host!r}: it names no address ({error}); give one such as 127.0.0.1") from error
        addresses.sort(key=lambda address: address[0] != socket.AF_INET)  # Most clients try IPv4 for `localhost`.
        self._family: socket.AddressFamily = addresses[0][0]
        self._address: tuple[Any, ...] = addresses[0][4]
        self._host = host
        self._is_local = _is_loopback(str(self._address[0]))
        self._key_digest = _key_digest(api_key)
        if not (self._is_local or self._key_digest):
            raise InputError(
                f"--host {host}: other machines can reach that address, so it needs an API key; "
                f"set {KEY_VARIABLE} or give --api-key"
            )

    def listen(self) -> socket.socket:
        try:
            return socket.create_server(self._address, family=self._family)
        except OSError as error:
            raise InputError(
                f"{self._host}, port {self._address[1]}: it cannot be listened on ({os.strerror(error.errno or 0)}); "
                "give another --port or --host"
            ) from error

    def check(self, headers: Mapping[str, str]) -> None:
        # A web page can point its own name at the loopback address, but its requests then bear that name.
        if self._is_local and not self._is_our_name(headers.get("host", "")):
            message = "the Host header must name the loopback address; connect to localhost or 127.0.0.1"
            raise RequestError(message, 403, code="invalid_host")
        if self._key_digest:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(_digest(key.strip()), self._key_digest)
            if not matches or scheme.lower() != "bearer":
                message = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`"
                raise RequestError(message, 401, code="invalid_api_key")

    def _is_our_name(self, header: str) -> bool:
        match = _HOST_HEADER.fullmatch(header.lower())
        if not match:
            return False
        name = match["bracketed"] or match["plain"]
        return name in ("localhost", self._host.lower()) or _is_loopback(name)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _key_digest(given: str | None) -> bytes | None:
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is None:
        return None
    if not re.fullmatch("[!-~]+", key):
        place = KEY_VARIABLE if given is None else "--api-key"
        raise InputError(f"{place}: a key is one or more ASCII characters, without spaces; give another")
    return _digest(key)


def _digest(key: str) -> bytes:
    """Digests have one length, so the time that a comparison takes does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()
