"""Reads and validates the TOML file of `edgereid watch`. Errors name the key, and never quote an address."""

import difflib
import os
import re
import ssl
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import SplitResult, urlsplit

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import fields, replace

from edgereid.deploy.cached_exports import DEFAULT_DETECTOR, DEFAULT_MODEL
from edgereid.models.catalog import CATALOG, DETECTOR_CATALOG
from edgereid_runtime.embedding.backend_selection import BackendName
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.repository import normalize_and_validate_name
from edgereid_runtime.gallery.storage.factory import DSN_PATTERN
from edgereid_runtime.system.files import read_text
from edgereid_runtime.video.streams import StreamSource

Table = TypeVar("Table", bound=Struct)
Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=1, le=86400)]

_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)\}")


class CameraTable(Struct, frozen=True):
    """Holds a `[cameras.NAME]` table, which has exactly one key."""

    url: Text | None = None
    usb: Text | None = None
    gstreamer: Text | None = None


class MqttConfig(Struct, frozen=True):
    """Holds the `[mqtt]` table."""

    url: Text
    topic: Text = "edgereid"
    ca_file: Text | None = None


class WatchConfig(Struct, frozen=True):
    """Holds the settings that docs/cameras.md describes, with variables expanded and paths resolved."""

    cameras: dict[str, StreamSource]
    mqtt: MqttConfig | None = None
    model: Text = DEFAULT_MODEL
    detector: Text = DEFAULT_DETECTOR
    gallery: Text | None = None
    device: Text | None = None
    backend: BackendName | None = None
    threads: Count | None = None
    budget: Count | None = None
    forget_after: Annotated[float, Meta(gt=0)] | Literal["auto", "never"] = "auto"
    keep_crops: bool = False
    fps: Annotated[float, Meta(ge=1, le=120)] = 5.0
    timeout: Seconds = 10.0
    log_interval: Seconds = 60.0


def load_config(path: Path) -> WatchConfig:
    """Reads a configuration file. Raises EdgeReidError for the first invalid setting."""
    try:
        settings = msgspec.toml.decode(read_text(path))
    except msgspec.DecodeError as error:
        raise EdgeReidError(f"{path} is not valid TOML: {error}.") from None
    cameras, mqtt = settings.pop("cameras", None), settings.pop("mqtt", None)
    config = _convert_table(settings | {"cameras": {}}, WatchConfig, "")
    directory = path.absolute().parent
    return replace(
        config,
        cameras=_parse_cameras(cameras),
        mqtt=None if mqtt is None else _parse_mqtt(mqtt, directory),
        model=_resolve_model("model", config.model, CATALOG, directory),
        detector=_resolve_model("detector", config.detector, DETECTOR_CATALOG, directory),
        gallery=_resolve_gallery(config.gallery, directory),
    )


def _convert_table(table: object, table_type: type[Table], prefix: str) -> Table:
    """Converts a TOML table whose keys start with `prefix`. msgspec's own errors would omit a camera's name."""
    fields_by_name = {field.name: field for field in fields(table_type)}
    if not isinstance(table, dict):
        raise EdgeReidError(f'{prefix[:-1]} must be a table: write [{prefix[:-1]}], and url = "..." below it.')
    values: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + name
        if name not in fields_by_name:
            raise EdgeReidError(f"{key} is not a setting. {_suggest_key(name, list(fields_by_name), prefix)}")
        value_type = fields_by_name[name].type
        try:
            values[name] = msgspec.convert(_expand_variables(key, value), value_type)
        except msgspec.ValidationError as error:
            refused_value = f" = {value!r}" if isinstance(value, int | float) else ""
            choices = [choice for member in get_args(value_type) for choice in get_args(member) if type(choice) is str]
            hint = f" The valid strings are: {', '.join(choices)}." if choices else ""
            raise EdgeReidError(
                f"{key}{refused_value} is not valid: {str(error).replace(' | null', '')}.{hint}"
            ) from None
    for name, field in fields_by_name.items():
        if field.required and name not in values:
            raise EdgeReidError(f"{prefix}{name} is required.")
    return table_type(**values)


def _suggest_key(name: str, valid_names: list[str], prefix: str) -> str:
    if prefix and name in WatchConfig.__struct_fields__:
        return f"{name} applies to all cameras, so move it above the first table."
    if nearest_names := difflib.get_close_matches(name, valid_names, 1):
        return f"The nearest is {prefix}{nearest_names[0]}."
    return f"The settings there are: {', '.join(valid_names)}."


def _expand_variables(key: str, value: object) -> object:
    """Replaces each ${NAME} in a string with that environment variable."""
    if not isinstance(value, str):
        return value
    if "\0" in value:
        raise EdgeReidError(f"{key} contains a null character. Remove it.")
    for name in _VARIABLE_PATTERN.findall(value):
        if name not in os.environ:
            raise EdgeReidError(f"{key} uses the environment variable {name}, which is not set.")
    return _VARIABLE_PATTERN.sub(lambda match: os.environ[match[1]], value)


def _parse_cameras(tables: object) -> dict[str, StreamSource]:
    if not isinstance(tables, dict) or not tables or isinstance(tables.get("url"), str):
        raise EdgeReidError(
            'cameras must have a table for each camera: write [cameras.door], and url = "..." below it.'
        )
    sources = {}
    for name, table in tables.items():
        try:
            normalized_name = normalize_and_validate_name(name)
        except EdgeReidError as error:
            raise EdgeReidError(f"cameras.{name!r}: {error}") from None
        if normalized_name in sources:
            raise EdgeReidError(f"cameras.{name!r} is the same name as cameras.{normalized_name}. Rename one.")
        sources[normalized_name] = _parse_source(table, f"cameras.{name}")
    return sources


def _parse_source(table: object, key: str) -> StreamSource:
    match _convert_table(table, CameraTable, f"{key}."):
        case CameraTable(str(url), None, None):
            scheme = _parse_url(f"{key}.url", url, ("rtsp", "rtsps", "http", "https")).scheme
            return StreamSource("url", scheme + url[len(scheme) :])  # FFmpeg needs the scheme in lowercase
        case CameraTable(None, str(device_path), None):
            if not device_path.startswith("/dev/"):
                raise EdgeReidError(f'{key}.usb must be a device path, such as "/dev/video0".')
            return StreamSource("usb", device_path)
        case CameraTable(None, None, str(pipeline)):
            import cv2  # deferred, so that the CLI starts without OpenCV

            if "appsink" not in pipeline:
                raise EdgeReidError(f'{key}.gstreamer must end in "! video/x-raw,format=BGR ! appsink".')
            if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
                raise EdgeReidError(
                    f"{key}.gstreamer needs an OpenCV built with GStreamer, such as JetPack's. PyPI's is not: use url."
                )
            return StreamSource("gstreamer", pipeline)
    raise EdgeReidError(f"{key} must have exactly one of the keys url, usb and gstreamer.")


def _parse_mqtt(table: object, directory: Path) -> MqttConfig:
    config = _convert_table(table, MqttConfig, "mqtt.")
    url = _parse_url("mqtt.url", config.url, ("mqtt", "mqtts"))
    if url.path.strip("/") or url.query or url.fragment:
        raise EdgeReidError("mqtt.url must end with the host or the port. Set the topic with mqtt.topic.")
    if re.search(r"^\$|[+#\x00-\x1f]|/$", config.topic):
        raise EdgeReidError(f"mqtt.topic = {config.topic!r} must not start with $, end with /, or contain + or #.")
    if ca_file := config.ca_file and _resolve_path(config.ca_file, directory):
        if url.scheme != "mqtts":
            raise EdgeReidError("mqtt.ca_file needs TLS. Start mqtt.url with mqtts://.")
        try:
            ssl.create_default_context(cafile=ca_file)
        except OSError:
            raise EdgeReidError(f"mqtt.ca_file: {ca_file} is not a readable certificate in PEM format.") from None
    return replace(config, ca_file=ca_file)


def _parse_url(key: str, text: str, schemes: tuple[str, ...]) -> SplitResult:
    if not text.lower().startswith(tuple(f"{scheme}://" for scheme in schemes)):
        raise EdgeReidError(f"{key} must start with one of: {', '.join(f'{scheme}://' for scheme in schemes)}.")
    try:
        url = urlsplit(text)
        # An unescaped / ? or # in a password ends the authority early, so the user would be taken for the host.
        is_ambiguous = "@" in text and "@" not in url.netloc
        if url.hostname and url.hostname.encode("idna") and url.port != 0 and not is_ambiguous and text.isprintable():
            return url
    except ValueError:  # its message can quote the password
        pass
    raise EdgeReidError(
        f"{key} is not a valid URL. Write it as {schemes[0]}://USER:PASSWORD@HOST:PORT, with any @ / ? # [ ] or % "
        "within a part as %40 %2F %3F %23 %5B %5D or %25."
    )


def _resolve_path(value: str, directory: Path) -> str:
    return str(directory / os.path.expanduser(value))  # noqa: PTH111, since `Path` raises for an unknown user


def _resolve_model(key: str, value: str, published_names: Collection[str], directory: Path) -> str:
    if value in published_names:
        return value
    if not Path(path := _resolve_path(value, directory)).is_file():
        problem = "it cannot be a URL" if DSN_PATTERN.search(value) else f"there is no file at {path}"
        raise EdgeReidError(f"{key}: {problem}. Give a file, or one of: {', '.join(published_names)}.")
    return path


def _resolve_gallery(value: str | None, directory: Path) -> str | None:
    return _resolve_path(value, directory) if value and not DSN_PATTERN.search(value) else value
