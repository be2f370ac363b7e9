"""Opens the source of an export: a checkpoint, an external ONNX model or a previous export."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
from msgspec import UNSET
from msgspec.structs import replace

from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid.models.catalog import identify_published_model
from edgereid_export.external.convention import Convention
from edgereid_export.external.loading import load_onnx
from edgereid_export.external.model import ExternalModel
from edgereid_export.onnx.optimization import optimize_graph
from edgereid_export.onnx.precision import convert_to_fp32, has_int8_layers
from edgereid_runtime.arrays import Floats
from edgereid_runtime.backends.registry import get_model_suffix
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.onnx_structure import is_edgereid_export, read_manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportSource:
    """Holds an opened model, from which any number of exports can be made.

    Attributes:
        reference: The embedder that runs the original, which is the reference of the parity check.
        graph: The model as an ONNX graph in FP32.
        unverified_model: The external model, if its input convention comes from the user and not from the catalog.
        reference_vectors: A cache of the reference's embeddings per evaluation set, shared by exports of this source.
    """

    reference: Embedder
    graph: ir.Model
    unverified_model: ExternalModel | None = None
    reference_vectors: dict[EvaluationSet | None, Floats] = field(default_factory=dict)


def open_source(
    path: Path, convention: Convention | None = None, size: tuple[int, int] | None = None, embedding: str | None = None
) -> ExportSource:
    """Loads a checkpoint, an external model or a previous export as an FP32 graph with edgereid's interface.

    Args:
        path: A checkpoint or an .onnx file.
        convention: An external model's normalization and channel order. It is required unless the file is cataloged.
        size: An external model's height and width, if its input size is dynamic.
        embedding: The name of an external model's embedding output, if it has several outputs.

    Raises:
        EdgeReidError: The file cannot be exported, or the other arguments do not apply to its format.
    """
    suffix = get_model_suffix(path)
    if suffix == ".plan":
        raise EdgeReidError(f"{path} is a TensorRT engine. Export from a checkpoint or an .onnx file.")
    if suffix == ".onnx" and not is_edgereid_export(path):
        source = _open_external_model_source(path, convention, size, embedding)
    elif convention or size or embedding:
        description = "a checkpoint" if suffix == ".pt" else "already an export"
        raise EdgeReidError(
            f"{path} is {description}, which defines its input and output. "
            "Omit the input convention, `size=...` and `embedding=...`, which apply only to external ONNX models."
        )
    else:
        source = _open_checkpoint_source(path) if suffix == ".pt" else _open_previous_export_source(path)
    optimize_graph(source.graph)
    return source


def _open_checkpoint_source(path: Path) -> ExportSource:
    from edgereid.models.torch_backend import open_checkpoint
    from edgereid_export.onnx.tracing import trace_to_onnx

    backend = open_checkpoint(path)
    return ExportSource(Embedder(backend), trace_to_onnx(backend.graph, backend.manifest))


def _open_previous_export_source(path: Path) -> ExportSource:
    graph = load_export_as_fp32_graph(path)
    return ExportSource(Embedder(path, backend="onnxruntime"), graph)


def load_export_as_fp32_graph(path: Path) -> ir.Model:
    """Returns the graph of an FP32 or FP16 export, in FP32."""
    if read_manifest(path).precision == "int8":
        raise EdgeReidError(
            f"{path} is an INT8 export, whose weights are irreversibly quantized. "
            "Export from its source, or from an FP32 or FP16 export of that."
        )
    graph = ir.from_proto(load_onnx(path))
    convert_to_fp32(graph)
    return graph


def _open_external_model_source(
    path: Path, convention: Convention | None, size: tuple[int, int] | None, embedding: str | None
) -> ExportSource:
    if published := identify_published_model(path):
        if convention not in (None, published.convention):
            raise EdgeReidError(
                f"{path} is {published.name}, which expects {published.convention} and not {convention}. "
                "Omit the input convention."
            )
        external = ExternalModel(path, published.convention, size, embedding, published.name)
        external.manifest = replace(external.manifest, stranger_distance=published.stranger_distance or UNSET)
        return ExportSource(Embedder(external), external.build_adapted_graph())
    external = ExternalModel(path, convention, size, embedding)
    if external.inferred_output:
        log.info(f"Using the output {external.inferred_output} as the embedding. `embedding=NAME` selects another.")
    graph = external.build_adapted_graph()
    if has_int8_layers(graph):
        log.info(
            f"{path} has layers in INT8. They stay in INT8, and the export's precision applies only to the others."
        )
    return ExportSource(Embedder(external), graph, unverified_model=external)
