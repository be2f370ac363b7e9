"""Owns the backend of one model: loading, the self-test, auto-tuning and closing, for Embedder and Detector."""

import os
import threading
from pathlib import Path
from typing import TypeVar

from edgereid_runtime.arrays import NamedArrays
from edgereid_runtime.backends.protocol import Backend
from edgereid_runtime.backends.registry import open_backend
from edgereid_runtime.embedding.backend_selection import (
    BackendName,
    open_openvino_in_accurate_precision,
    resolve_backend_name,
    select_fastest_backend,
)
from edgereid_runtime.embedding.self_test import run_self_test
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import ManifestType, require_manifest_type
from edgereid_runtime.system.fork import ForkGuard

Self = TypeVar("Self", bound="LoadedModel")


class LoadedModel:
    """Loads a model whose manifest must be a `manifest_type`. `Embedder` documents the other arguments."""

    def __init__(
        self,
        model: "str | os.PathLike[str] | Backend",
        manifest_type: type[ManifestType],
        device: str | None,
        backend: BackendName | None,
        threads: int | None,
        self_test: bool,
    ) -> None:
        if threads is not None and threads < 1:
            raise EdgeReidError(f"`threads=...` must be 1 or more, not {threads}.")
        self._auto_tuning_path: Path | None = None  # the model file, while the backend is still to be selected
        source: object = "The model"
        if isinstance(model, str | os.PathLike):
            source = path = Path(model)
            name = resolve_backend_name(path, device, backend)
            model = (
                open_openvino_in_accurate_precision(path, threads)
                if name == "openvino"
                else open_backend(path, device, threads)
            )
            if name == "auto":
                self._auto_tuning_path = path.absolute()
        self.backend = model
        self.threads = threads
        self._closed = False
        self._fork_guard = ForkGuard()
        self._selection_lock = threading.Lock()
        try:
            manifest = require_manifest_type(model.manifest, manifest_type, source)
            if self_test and manifest.self_test:
                run_self_test(model)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Frees the model's memory. It is idempotent."""
        self._closed = True
        if not self._fork_guard.is_inherited:  # the model's threads and GPU context belong to the parent
            with self._selection_lock:
                self.backend.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _select_backend(self) -> None:
        """Switches to the fastest backend, unless one was requested or has been selected."""
        if self._fork_guard.is_inherited:  # OpenVINO cannot run in a forked child, and the lock may be held
            return
        with self._selection_lock:
            if self._auto_tuning_path and not self._closed:
                self.backend = select_fastest_backend(self.backend, self._auto_tuning_path, self.threads)
            self._auto_tuning_path = None

    def _run_backend(self, backend: Backend, inputs: NamedArrays) -> NamedArrays:
        if self._closed:
            raise EdgeReidError(f"This {type(self).__name__} is closed.")
        if backend.device != "cpu":  # a CUDA context is invalid in a forked child
            self._fork_guard.check_not_forked_child(type(self).__name__)
        return backend.run(inputs)
