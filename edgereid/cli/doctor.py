"""Defines the `doctor` command. It depends only on click, so it runs when other packages are broken."""

import json
from collections.abc import Iterator
from pathlib import Path

import click

from edgereid.cli.messages import redact_passwords, replace_arguments_with_flags
from edgereid.doctor.diagnosis import Blocker, find_blockers_by_job
from edgereid.doctor.isolation import ProbeResult, run_in_subprocess
from edgereid.doctor.model_checks import run_model_checks
from edgereid.doctor.probes import PROBES

_TITLES = {
    "driver": "NVIDIA driver",
    "cuda_bindings": "cuda-bindings",
    "tensorrt": "TensorRT",
    "tensorrt_rtx": "TensorRT-RTX",
    "onnx_runtime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "opencv": "OpenCV",
    "core_packages": "core packages",
    "onnx": "onnx",
    "torch": "PyTorch",
}


@click.command()
@click.argument("model", type=click.Path(path_type=Path), required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for a bug report.")
@click.pass_context
def doctor(context: click.Context, model: Path | None, as_json: bool) -> None:
    """Report which jobs this machine can run, and how to fix the rest.

    Given MODEL, also build, verify and benchmark it, and exit with 1 if a step fails. No file is kept.

    Example: edgereid doctor model.onnx --json
    """
    if model and not model.exists():  # it may be a gallery's URL, and the report quotes it
        model = Path(redact_passwords(str(model)))
    probe_results = {name: run_in_subprocess(probe) for name, probe in PROBES.items()}
    blockers = find_blockers_by_job(probe_results)
    if not as_json:
        _print_machine_report(probe_results, blockers)
    steps: dict[str, ProbeResult] = {}
    if model:
        for name, result in _iter_model_check_results(model, blockers):
            if not as_json:
                heading = "" if steps else f"\n{model.name}\n"
                click.echo(heading + _format_row(name, _format_probe_result(result)))
            steps[name] = result
    if as_json:
        jobs = {job: _serialize_job_status(blocker) for job, blocker in blockers.items()}
        report = {"machine": probe_results, "jobs": jobs, "model": steps if model else None}
        click.echo(json.dumps(report, indent=2))
    has_failed = any("error" in result for result in steps.values())
    context.exit(1 if has_failed else 0)


def _iter_model_check_results(model: Path, blockers: dict[str, Blocker | None]) -> Iterator[tuple[str, ProbeResult]]:
    """Yields each step's name and result. A readable model that no backend can run ends with a failed step."""
    steps = {}
    for name, result in run_model_checks(
        model,
        runs_on_cpu=not blockers["run .onnx on the CPU"],
        runs_on_cuda=not blockers["run .onnx on a GPU"],
        runs_engines=not blockers["build and run engines"],
    ):
        steps[name] = result
        yield name, result
    if len(steps) == 1 and "error" not in steps["read"]:
        yield "run", {"error": "no backend on this machine can run it"}


def _serialize_job_status(blocker: Blocker | None) -> dict[str, object]:
    if blocker is None:
        return {"works": True}
    return {"works": False, "cause": blocker.cause, "cure": blocker.fix}


def _print_machine_report(probe_results: dict[str, ProbeResult], blockers: dict[str, Blocker | None]) -> None:
    system = probe_results["system"]
    if "error" in system:
        click.echo(_format_row("system", system["error"]))
    else:
        offline_cores = system["cores_switched_off"]
        offline_note = f", {offline_cores} offline" if offline_cores else ""
        features = " ".join(system["cpu_features"]) or "no known features"
        jetson_linux = f", Jetson Linux {system['jetson_linux']}" if system["jetson_linux"] else ""
        click.echo(_format_row("edgereid", f"{system['edgereid']} on Python {system['python']}, {system['os']}"))
        click.echo(_format_row("board", (system["board"] or "unknown") + jetson_linux))
        click.echo(_format_row("CPU", f"{system['cpu']}, {system['cores']} cores{offline_note}; {features}"))
    power = probe_results["power"]
    click.echo(_format_row("power mode", power.get("error") or power["mode"] or "none"))
    for name, title in _TITLES.items():
        click.echo(_format_row(title, _format_probe_result(probe_results[name])))
    click.echo("\nThis machine can")
    for job, blocker in blockers.items():
        if blocker is None:
            click.echo(f"  yes  {job}")
            continue
        click.echo(f"  no   {job}: {blocker.cause}")
        if blocker.fix:
            click.echo(f"       fix: {blocker.fix}")


def _format_row(title: str, text: str) -> str:
    return f"{title:<18}{text}"


def _format_probe_result(result: ProbeResult) -> str:
    """Formats a probe result on one line, omitting false and missing values."""
    parts = []
    for name, value in result.items():
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        label = "" if name in ("version", "error", "model") else name.replace("_", " ")
        if value is None or value is False or not text:
            continue
        parts.append(label if value is True else f"{label} {text}".strip())
    return replace_arguments_with_flags(", ".join(parts))
