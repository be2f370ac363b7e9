"""The public Python API: its functions, types and error messages."""

import ast
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
from support.engines import install_fake_gpu
from support.models import TINY_HCSTNET

import edgereid
from edgereid.cli import main
from edgereid.cli.messages import replace_arguments_with_flags
from edgereid.cli.train import parse_recipe_overrides

ROOT = Path(__file__).parents[2]
PUBLIC = {name: getattr(edgereid, name) for name in edgereid.__all__}


@pytest.mark.slow
def test_train_export_build_verify_evaluate_and_benchmark_from_python(dataset_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install_fake_gpu(monkeypatch)
    trained = edgereid.train(
        dataset_directory, "hcstnet-small", settings=parse_recipe_overrides(TINY_HCSTNET), max_steps=2
    )
    assert (trained.checkpoint, [row["step"] for row in trained.history]) == (Path("ckpt.pt"), [1, 2])

    exported = edgereid.export(trained.checkpoint, precision="fp16")
    assert (exported.manifest.precision, exported.engine.path) == ("fp16", Path("model.plan"))
    assert exported.engine.lowest_cosine > 0.999
    assert edgereid.build("model.onnx", "small.plan", max_batch=8).max_batch == 8
    assert edgereid.verify("small.plan", "ckpt.pt").lowest_cosine > 0.999

    scores = edgereid.evaluate("ckpt.pt", dataset_directory, frames=1, simulate_infrared="day2")
    assert (scores.queries, scores.modalities["night"].queries) == (60, 40)
    assert edgereid.benchmark("model.onnx", sequences=np.int64(2), seconds=0).latency_ms.p50 > 0


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("export", {"precision": "half"}),
        ("export", {"false_accept_rate": 2}),
        ("export", {"mean": 0.5}),
        ("build", {"workspace": 0}),
        ("benchmark", {"sequences": 1.5}),
        ("benchmark", {"threads": 0}),
        ("evaluate", {"data": "people", "shots": 3}),
    ],
)
def test_invalid_argument_error_names_argument_before_any_file_is_read(call, arguments):
    with pytest.raises(edgereid.EdgeReidError, match=list(arguments)[-1]):
        PUBLIC[call]("missing.onnx", **arguments)


def iter_edgereid_classes(annotation):
    if inspect.isclass(annotation) and getattr(annotation, "__module__", "").startswith("edgereid"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from iter_edgereid_classes(argument)


def test_public_functions_return_only_public_types():
    annotations = []
    for public_object in PUBLIC.values():
        members = (
            [public_object]
            if inspect.isfunction(public_object)
            else [v for k, v in vars(public_object).items() if k[0] != "_"]
        )
        functions = filter(inspect.isfunction, (getattr(member, "fget", member) for member in members))
        annotations += [function.__annotations__["return"] for function in functions]
        if inspect.isclass(public_object):
            annotations += inspect.get_annotations(public_object).values()
    returned = {returned_class for annotation in annotations for returned_class in iter_edgereid_classes(annotation)}
    assert {edgereid.Manifest, edgereid.Match, edgereid.Change} <= returned <= set(PUBLIC.values())


def test_public_names_import_without_torch_onnx_or_onnx_runtime():
    script = "import sys; from edgereid import *; assert not {'torch', 'onnx', 'onnxruntime'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_library_messages_name_arguments_instead_of_flags():
    commands = [*main.commands.values(), *main.commands["gallery"].commands.values()]
    flags = {flag for command in commands for option in command.params for flag in option.opts + option.secondary_opts}
    flags = {flag for flag in flags if flag.startswith("--")}
    mentioned_flags = set()
    for directory in ("edgereid", "runtime", "export", "calibration"):
        for path in (path for path in (ROOT / directory).rglob("*.py") if "cli" not in path.relative_to(ROOT).parts):
            tree = ast.parse(path.read_text("utf-8"))
            assert not flags & set(re.findall(r"--[a-z][\w-]+", path.read_text("utf-8"))), path
            raised = "".join(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Raise))
            mentioned_flags |= set(re.findall(r"--[\w-]+", replace_arguments_with_flags(raised)))
    external_flags = {"--system-site-packages", "--encoding", "--locale", "--template"}  # venv and createdb
    assert {"--data", "--int8", "--no-self-test"} <= mentioned_flags <= flags | external_flags


def test_arguments_in_messages_are_replaced_with_flags():
    message = 'Pass `precision="int8"`, `max_batch=...`, `size=(64, 32)` and `self_test=False` at `seed`.'
    assert (
        replace_arguments_with_flags(message) == "Pass --int8, --max-batch, --size 64 32 and --no-self-test at `seed`."
    )


def test_cli_startup_imports_neither_numpy_nor_opencv():
    script = "import sys, edgereid.cli; edgereid.EdgeReidError; assert not {'numpy', 'cv2'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_published_model_name_used_as_file_suggests_export(cli):
    assert "edgereid export intel-0287" in cli("info", "intel-0287", expect=2).stderr
