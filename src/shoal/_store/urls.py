"""Opens a store by its URL, without torch."""

import re
from urllib.parse import parse_qsl, unquote, urlsplit

from shoal import _settings
from shoal._store.base import DEFAULT_TIMEOUT_S, Duration, Store, seconds

_FORMS = "shoal://host:port, etcd://host:port/name, file:///path or memory://"
_PASSWORD = re.compile(r"(?s)^((?:[^:/]*://)?+[^:/]*:).*(?:@|%40)")  # up to the last @, which torch may have escaped
_ESCAPING = " In a password write / as %2F, ? as %3F and # as %23, or put it in SHOAL_ETCD_PASSWORD."


def open_url(url: str, timeout_s: Duration = DEFAULT_TIMEOUT_S, *, guest: bool = False) -> Store:
    """A `guest` is not a member of the job."""
    if not isinstance(url, str):
        raise TypeError(f"A store's URL is a str, not {type(url).__name__}. Write {_FORMS}.")
    scheme, authority, path, options = split(url)
    match scheme:
        case "shoal" if path in ("", "/"):
            from shoal._store.client import Client

            check_options(url, options)
            return Client(*host_and_port(authority, url), timeout_s, guest=guest)
        case "etcd":
            return _open_etcd(url, timeout_s)
        case "file" if path and authority in ("", "localhost"):
            from shoal._store.file import FileJournal
            from shoal._store.local import LocalStore

            check_options(url, options, "world_size")
            journal = FileJournal(path, _positive(url, options, "world_size"), seconds(timeout_s), guest)
            return LocalStore(f"file://{path}", timeout_s, journal)
        case "memory":
            from shoal._store.local import LocalStore
            from shoal._store.memory import MemoryJournal

            check_options(url, options)
            return LocalStore(url, timeout_s, MemoryJournal(authority + path))
    raise ValueError(f"{shown(url)} is not the URL of a store. Write {_FORMS}.")


def _open_etcd(url: str, timeout_s: Duration) -> Store:
    from shoal._store.etcd.cluster import Cluster, Login
    from shoal._store.etcd.store import EtcdStore

    _, authority, path, options = split(url)
    account, has_account, hosts = authority.rpartition("@")
    try:
        members = [host_and_port(member, url, 2379) for member in hosts.split(",")]
    except ValueError as error:
        raise ValueError(f"{error}{_ESCAPING if _PASSWORD.search(url) else ''}") from None
    check_options(url, options, "ttl", "cacert", "cert", "key")
    login = None
    if has_account:
        user, _, password = map(unquote, account.partition(":"))
        login = Login(user, password or _settings.etcd_password())
        if not login.user or not login.password:
            raise ValueError(f"{shown(url)} needs a user before the @, and a password: set SHOAL_ETCD_PASSWORD.")
    ttl_s = _positive(url, options, "ttl") or 10
    return EtcdStore(Cluster(members, options, login), path.strip("/"), timeout_s, ttl_s)


def shown(url: str) -> str:
    """The URL as a message quotes it: without what may be a password, however badly the URL is written."""
    return repr(re.sub(r"(?is)\b(pass\w*=).*", r"\1***", _PASSWORD.sub(r"\1***@", url)))


def split(url: str) -> tuple[str, str, str, dict[str, str]]:
    """(scheme, authority, path, options). The authority is not checked, as etcd's lists several hosts."""
    scheme, found, rest = url.partition("://")
    rest, _, query = rest.partition("?")
    authority, slash, path = rest.partition("/")
    options = dict(parse_qsl(query, keep_blank_values=True))
    return scheme.lower() if found else "", authority, unquote(slash + path), options


def host_and_port(authority: str, url: str, default_port: int | None = None) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{authority}")
        host, port = parts.hostname, default_port if parts.port is None else parts.port
    except ValueError:
        host = port = None
    if not host or not port or "@" in authority:
        raise ValueError(f"{shown(url)} needs a host and a port from 1 to 65535, as in node0:29500 or [fd00::1]:29500.")
    return host, port


def check_options(url: str, options: dict[str, str], *known: str) -> None:
    for name in options:
        if name not in known:
            which = f"the option {name!r}" if name in shown(url) else "an unknown option"
            raise ValueError(f"{shown(url)} has {which}. This kind of store takes {', '.join(known) or 'none'}.")


def _positive(url: str, options: dict[str, str], name: str) -> int | None:
    if name not in options:
        return None
    if not options[name].isdecimal() or not 0 < int(options[name]) < 1 << 31:
        raise ValueError(f"In {shown(url)}, {name} must be a whole number, 1 or more.")
    return int(options[name])
