"""Prints results, as tables or as JSON."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec

from edgereid_runtime.formats.manifest import AnyManifest, BoxParity, DetectorManifest, Manifest, Parity, Threshold
from edgereid_runtime.matching.fitted_threshold import compute_gallery_capacity

TableRows = list[tuple[str, str]]


def print_json(value: Any) -> None:
    """Prints anything that msgspec can encode, and paths, as indented JSON."""
    click.echo(msgspec.json.format(msgspec.json.encode(value, enc_hook=os.fspath)))


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Prints rows as aligned columns. Without a header, each row is a name and its value."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, show_header=header is not None, pad_edge=False)
    rows = [[str(cell) for cell in row] for row in rows]
    for title in header or ("", ""):
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)  # cells can hold user input
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets each row on one line
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def serialize_manifest(manifest: AnyManifest) -> dict[str, Any]:
    """Returns a manifest's fields for JSON output, without its large arrays."""
    fields: dict[str, Any] = {
        name: None if value is msgspec.UNSET else value for name, value in msgspec.structs.asdict(manifest).items()
    }
    del fields["self_test"], fields["batch_check"]
    if isinstance(manifest, DetectorManifest):
        return fields
    del fields["projection"]
    if manifest.threshold:
        fields["threshold"] = msgspec.structs.asdict(manifest.threshold) | {
            "lights": _count_lighting_conditions(manifest.threshold)
        }
        del fields["threshold"]["lighting"]
    return fields | {"projected_from": manifest.projection and manifest.projection.source_space}


def format_manifest_rows(manifest: AnyManifest) -> TableRows:
    """Returns the (label, text) rows that describe a model."""
    rows = [("model", f"{manifest.model}, {manifest.parameters:,} parameters")]
    if isinstance(manifest, DetectorManifest):
        rows.append(("input", f"{manifest.height} x {manifest.width}"))
        rows.append(("detection", f"{manifest.candidates:,} person candidates, NMS at IoU {manifest.nms_iou}"))
    else:
        rows.append(("input", f"{manifest.height} x {manifest.width}, window of {manifest.window}"))
        rows.append(("embedding", f"{manifest.embedding_width} dimensions, space {manifest.space}"))
    rows.append(("precision", f"{manifest.precision} for {manifest.target}"))
    if manifest.pipeline:
        rows.append(("pipeline", f"{manifest.pipeline}: float RGB from 0 to 1, channels first"))
    if int8 := manifest.quantisation:
        float_layers_note = f"; in floating point: {', '.join(int8.float_layers)}" if int8.float_layers else ""
        rows.append(("INT8", f"{int8.int8_share:.0%} of the convolution arithmetic{float_layers_note}"))
    if isinstance(manifest, Manifest):
        rows.append(("threshold", _format_threshold(manifest.threshold)))
    return [*rows, *(format_parity_rows(manifest.parity) if manifest.parity else [])]


def _format_threshold(threshold: Threshold | None) -> str:
    if not threshold:
        return "none fitted, so search uses its default; export with labeled --data to fit one"
    lighting_note = "adapts to the lighting" if threshold.lighting else "valid only for that lighting"
    return (
        f"{threshold.similarity:.3f} for {threshold.curve[0][0]:.2%} false accepts, "
        f"on up to {threshold.frames} frames ({', '.join(threshold.modalities)}); {lighting_note}; "
        f"cross-validated: {threshold.false_accept_rate:.2%} false and {threshold.true_accept_rate:.1%} true accepts; "
        f"the rate holds for a gallery of up to {compute_gallery_capacity(threshold)} vectors"
    )


def _count_lighting_conditions(threshold: Threshold) -> int:
    return len(threshold.lighting.limits) if threshold.lighting else 0


def format_parity_rows(parity: Parity | BoxParity) -> TableRows:
    """Returns the (label, text) rows of a parity check's metrics, followed by its verdict."""
    simulated = ", simulated on the CPU" if parity.simulated else ""
    verdict_row = "parity", f"{parity.verdict}: {parity.reason}"
    if isinstance(parity, BoxParity):
        return [
            ("checked on", f"{parity.boxes} boxes in {parity.frames} {parity.data} frames{simulated}"),
            ("boxes", f"mean IoU {parity.mean_iou:.4f}, mean score error {parity.mean_score_error:.4f}"),
            verdict_row,
        ]
    rows = [
        ("checked on", f"{parity.sequences} {parity.data} sequences{simulated}"),
        ("cosine", f"mean {parity.mean_cosine:.6f}, lowest {parity.lowest_cosine:.6f}"),
        ("neighbors", f"{parity.neighbour_agreement:.1%} keep their nearest neighbor"),
    ]
    if parity.protocol:
        rows.append(("protocol", parity.protocol))
    for name, accuracy in parity.accuracy.items():
        rows.append((f"identities, {name}", str(accuracy.people)))
        for score, change in (("mAP", accuracy.map), ("rank-1", accuracy.rank1)):
            low, high = change.interval
            text = (
                f"{change.reference:.2f} -> {change.model:.2f} (95% interval of the change: {low:+.2f} to {high:+.2f})"
            )
            rows.append((f"{score}, {name}", text))
    return [*rows, verdict_row]
