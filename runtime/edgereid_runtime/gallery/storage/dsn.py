"""Parses a PostgreSQL URL, keeps its password out of messages, and enables TLS verification for remote servers."""

import ipaddress
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict

from edgereid_runtime.errors import EdgeReidError

# libpq misreads a password that has a bare @ or /, and then quotes parts of it as the host or the database.
_UNAMBIGUOUS_URL = re.compile(r"postgres(ql)?://([^@/?]*@)?[^@]*")
# libpq reads a parameter without a preceding ? as part of a name, which messages quote.
_MISPLACED_PARAMETER = re.compile(r"password\s*=|[&;\s]\w+=", re.IGNORECASE)
# These detect a dead connection within seconds. The URL overrides them.
_DEFAULT_PARAMETERS = {
    "application_name": "edgereid",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "5000",
}


class PostgresDsn:
    """Holds libpq connection parameters. They include any password, so only `label` may be displayed."""

    def __init__(self, url: str) -> None:
        url_parameters = _parse_url(url)
        if url_parameters is None or not re.fullmatch(r"[\d,]*", url_parameters.get("port", "")):
            raise EdgeReidError(
                "The gallery's URL is not valid. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any "
                "@ / ? % or space within a part as %40 %2F %3F %25 or %20."
            )
        user = f"{url_parameters['user']}@" if "user" in url_parameters else ""
        host = url_parameters.get("host") or url_parameters.get("hostaddr", "")
        port = f":{url_parameters['port']}" if "port" in url_parameters else ""
        self.label = f"postgresql://{user}{host}{port}/{url_parameters.get('dbname', '')}"
        if _MISPLACED_PARAMETER.search(self.label):
            raise EdgeReidError("The gallery's URL is not valid. Its parameters must follow a ?, separated by &.")
        if url_parameters.get("sslmode") == "prefer" and not re.search(r"[?&]sslmode=prefer", url):
            del url_parameters["sslmode"]  # libpq derives it from the obsolete requiressl=0
        # A standby accepts connections but no writes, and its lag would look like a restore from a backup.
        session = {
            "target_session_attrs": _get_url_or_environment_parameter(url_parameters, "target_session_attrs")
            or "read-write"
        }
        self.parameters = (
            _DEFAULT_PARAMETERS
            | url_parameters
            | session
            | _choose_tls_parameters(url_parameters)
            | {"client_encoding": "UTF8"}
        )


def _parse_url(url: str) -> dict[str, str] | None:
    """Returns the URL's parameters, or None if it is invalid. libpq's own error would quote the URL."""
    if not _UNAMBIGUOUS_URL.fullmatch(url) or "\0" in url:
        return None
    try:
        return {key: str(value) for key, value in conninfo_to_dict(url).items() if value}
    except (psycopg.Error, UnicodeError):
        return None


def _get_url_or_environment_parameter(url_parameters: Mapping[str, str], key: str) -> str:
    """Returns a parameter from the URL, or else from libpq's environment variable for it."""
    return url_parameters.get(key) or os.environ.get(f"PG{key.upper().replace('_', '')}", "")


def _choose_tls_parameters(url_parameters: Mapping[str, str]) -> dict[str, str]:
    """Returns the parameters that verify the server, unless the URL has an `sslmode` or every host is local."""
    parameters = (
        {} if "sslmode" in url_parameters or not _needs_default_sslmode(url_parameters) else {"sslmode": "verify-full"}
    )
    root_certificate = _get_url_or_environment_parameter(url_parameters, "sslrootcert")
    # The OpenSSL in psycopg's binary wheel does not know where this system keeps its CA certificates.
    uses_system_roots = root_certificate == "system" or not (root_certificate or _has_default_root_certificate())
    sslmode = _get_url_or_environment_parameter({**url_parameters, **parameters}, "sslmode")
    if (
        sslmode == "verify-full"
        and uses_system_roots
        and not _get_url_or_environment_parameter(url_parameters, "service")
    ):
        parameters["sslrootcert"] = _find_system_ca_bundle() or "system"
    return parameters


def _needs_default_sslmode(url_parameters: Mapping[str, str]) -> bool:
    if _get_url_or_environment_parameter(url_parameters, "service"):
        raise EdgeReidError(
            "A PostgreSQL service file can name any host, so the gallery's URL must set the TLS mode. "
            "Add sslmode=verify-full to it, or another mode."
        )
    addresses = _get_url_or_environment_parameter(url_parameters, "hostaddr").split(",")
    hosts = (
        addresses
        if all(addresses)
        else [*addresses, *_get_url_or_environment_parameter(url_parameters, "host").split(",")]
    )
    return not (
        all(map(_is_local_host, hosts))
        or _get_url_or_environment_parameter(url_parameters, "sslmode") in ("verify-ca", "verify-full")
    )


def _has_default_root_certificate() -> bool:
    directory = os.path.expandvars("%APPDATA%/postgresql") if os.name == "nt" else os.path.expanduser("~/.postgresql")  # noqa: PTH111
    return os.access(Path(directory, "root.crt"), os.F_OK)


def _find_system_ca_bundle() -> str | None:
    paths = ssl.get_default_verify_paths()  # `cafile` follows SSL_CERT_FILE, and is None on Ubuntu 22.04
    candidates = paths.cafile, paths.capath and f"{paths.capath}/ca-certificates.crt"
    return next((path for path in candidates if path and os.access(path, os.R_OK)), None)


def _is_local_host(host: str) -> bool:
    if host in ("", "localhost") or host.startswith(("/", "@")):  # / and @ denote Unix sockets
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
