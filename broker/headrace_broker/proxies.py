"""Which proxy a request goes through, by `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`.

aiohttp's `trust_env` is not used. It also sends the passwords in `~/.netrc` to whichever host a
document names, and reads the environment on a thread for each request.
"""

import ipaddress
from contextlib import suppress
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL

from headrace_dscl.errors import InvalidError


def proxy_for(url: URL) -> URL | None:
    """Return the proxy for a URL, or None to connect directly. Raises `InvalidError`.

    Loopback is always direct, as a proxy's own loopback is another place.
    """
    settings = getproxies_environment()
    setting = settings.get(url.scheme)
    host = url.raw_host or ""
    if not setting or host == "localhost" or host.endswith(".localhost"):
        return None
    if proxy_bypass_environment(f"{host}:{url.port}", settings):
        return None
    if _is_direct_address(host, settings.get("no", "")):
        return None
    with suppress(ValueError):
        proxy = URL(setting if "://" in setting else f"http://{setting}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise InvalidError(
        f"{url.scheme.upper()}_PROXY is not the URL of an HTTP proxy",
        "write it like http://proxy:3128, or name the service's host in NO_PROXY",
    )


def _is_direct_address(host: str, no_proxy: str) -> bool:
    """Whether a host is an IP address on loopback, or in a network that `NO_PROXY` lists."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if address in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or address.is_unspecified
