"""Builds a TensorRT engine, and writes it only if it passes its checks on the GPU, where one is available."""

import logging
from contextlib import closing
from pathlib import Path

from edgereid.deploy.batch_check import check_outputs_at_batch_sizes
from edgereid.progress import show_phase_progress
from edgereid.results import BuildResult
from edgereid_export.tensorrt.engine import build_engine
from edgereid_runtime.backends.tensorrt.backend import TensorRtBackend, list_padded_batch_sizes
from edgereid_runtime.embedding.self_test import run_self_test
from edgereid_runtime.errors import CheckError
from edgereid_runtime.formats.plan import write_plan

log = logging.getLogger(__name__)


def build_verified_engine(
    source: Path, output: Path, *, max_batch: int | None, gpu: int, workspace: int, self_test: bool
) -> BuildResult:
    """Implements `edgereid.build`, which documents the arguments."""
    with show_phase_progress() as on_progress:
        plan = build_engine(
            source, output, max_batch=max_batch, gpu_index=gpu, workspace_mib=workspace, on_progress=on_progress
        )
    record, cosine = plan.record, None
    check_summary = "No GPU is available, so the engine has not been run."
    if record.gpu:
        sizes = list_padded_batch_sizes(record.max_batch)
        with closing(TensorRtBackend(plan, gpu)) as engine:
            try:
                cosine = check_outputs_at_batch_sizes(engine, sizes)
                if self_test:
                    run_self_test(engine)
            except CheckError as error:
                raise CheckError(f"{error} {output} was not written.") from error
        check_summary = f"On {record.gpu} it matches {source} at all {len(sizes)} batch sizes (cosine {cosine:.5f})."
    write_plan(plan)
    log.info(f"Built {output} with {record.library} {record.library_version}. {check_summary}")
    if (record.manifest.pipeline, record.library) == ("deepstream", "tensorrt_rtx"):
        log.info("DeepStream cannot load a TensorRT-RTX engine. Rebuild with DeepStream's own TensorRT.")
    return BuildResult(output, record.library, record.library_version, record.gpu, record.max_batch, cosine)
