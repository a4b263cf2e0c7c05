"""The addresses that the control channel accepts."""

import ipaddress
from urllib.parse import urlsplit

from rollout.errors import RequestError


def host_of(address: object, secret: object) -> str:
    """Checks an address, and that it has a secret unless it is a loopback one."""
    try:
        parts = urlsplit(address) if isinstance(address, str) else None
    except ValueError:
        parts = None
    if parts is None or parts.scheme != "tcp" or not parts.hostname or ";" in parts.netloc:
        raise RequestError(f"an address has the form 'tcp://host:port', unlike {address!r}")
    if secret is not None and (not isinstance(secret, str) or len(secret) < 16):
        raise RequestError("secret must be a string of 16 or more characters")
    if secret is None and not _is_loopback(parts.hostname):
        raise RequestError(
            f"{address} is not a loopback address, so both ends need the same secret=, "
            "such as one from secrets.token_hex()"
        )
    return parts.hostname


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
