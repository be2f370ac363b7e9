"""Downloads catalog models into the user's cache. The runtime never does."""

import logging
from pathlib import Path

from edgereid.models.catalog import CATALOG, DETECTOR_CATALOG, PublishedFile, get_cache_path, get_published_file
from edgereid_runtime.errors import EdgeReidError

log = logging.getLogger(__name__)

_TIMEOUT_S = 30  # for connecting and for each read, not for the whole transfer


def resolve_or_download_model_path(model: str | Path) -> Path:
    """Returns the local path of `model`, which is a catalog name or a file path.

    A catalog model is downloaded unless it is already cached.

    Raises:
        EdgeReidError: The download fails, or `model` has the form of a name but is not in the catalog.
    """
    path = Path(model)
    if published := get_published_file(model):
        return _download_if_not_cached(published)
    if not (path.exists() or path.suffix or path.parent.name):
        raise EdgeReidError(
            f"{model} is neither a file nor a published model. The re-ID models are {', '.join(CATALOG)}, and the "
            f"detectors are {', '.join(DETECTOR_CATALOG)}."
        )
    return path


def _download_if_not_cached(model: PublishedFile) -> Path:
    path = get_cache_path(model)
    log.info(f"{model.name} is {model.size / 1e6:.1f} MB, under the {model.licence} license. {model.training_data}")
    if not model.matches_file(path):
        log.info(f"Downloading {model.url}")
        _download_model(model, path)
    return path


def _download_model(model: PublishedFile, path: Path) -> None:
    """Downloads `model`, and moves it to `path` only if it is complete and matches the pinned hash."""
    try:
        import pooch
        import requests
    except ModuleNotFoundError as error:
        raise EdgeReidError(f'{error.name} is not installed. Run: pip install "edgereid[export]"') from error

    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_S)
    try:
        pooch.retrieve(model.url, ":".join(model.pinned_hash), path.name, path.parent, downloader=downloader)
    except requests.RequestException as error:
        raise _create_download_error(model, path, _describe_network_error(error)) from error
    except ValueError as error:
        raise _create_download_error(
            model, path, "the response does not match the pinned hash, and was discarded"
        ) from error
    except OSError as error:
        raise EdgeReidError(
            f"Cannot write {path}: {error.strerror or error}. Download {model.url} manually, and pass its path."
        ) from error


def _describe_network_error(error: Exception) -> str:
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server returned HTTP {error.response.status_code} {error.response.reason}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the response was truncated"
    if isinstance(error, requests.exceptions.SSLError):
        return "the TLS handshake or certificate verification failed"
    return "the connection failed or timed out"


def _create_download_error(model: PublishedFile, path: Path, cause: str) -> EdgeReidError:
    return EdgeReidError(
        f"Cannot download {model.name}: {cause}. Retry, or download {model.url} elsewhere and copy it to {path}"
    )
