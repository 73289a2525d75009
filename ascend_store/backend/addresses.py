"""Formats a host and a port as one string, with the brackets that an IPv6 address needs."""


def is_ipv6(host: str) -> bool:
    """Return whether `host` is an IPv6 address. Names and IPv4 addresses have no colon."""
    return ":" in host


def url_host(host: str) -> str:
    """Return `host` as it is written in front of a port: an IPv6 address goes in brackets."""
    return f"[{host}]" if is_ipv6(host) else host


def join_host_port(host: str, port: int) -> str:
    """Return `HOST:PORT` for a host that is given without brackets."""
    return f"{url_host(host)}:{port}"
