"""Defines the `eval` command, which prints the scores that `edgereid.evaluate` gives."""

from typing import Any

import click

from edgereid import api
from edgereid.cli import options
from edgereid.cli.output import print_json, print_table
from edgereid.evaluation.evaluation_set import SysuGalleries, SysuSearch, SysuShots
from edgereid.results import Scores


@click.command("eval", context_settings=options.build_context_settings_from_defaults(api.evaluate))
@options.model
@click.argument("data", type=options.PATH)
@click.option("--frames", type=int, help="Frames per sequence.  [default: all; 1 for SYSU-MM01]")
@click.option("--rerank", is_flag=True, help="Apply k-reciprocal re-ranking.")
@click.option("--search", type=options.create_choice_type(SysuSearch), help="SYSU-MM01's gallery cameras.")
@click.option("--shots", type=options.create_choice_type(SysuShots), help="SYSU-MM01's images per person and camera.")
@click.option("--galleries", type=options.create_choice_type(SysuGalleries), help="SYSU-MM01's gallery sampling.")
@options.simulate_infrared
@options.add_embedder_options
@options.as_json
def eval(as_json: bool, **arguments: Any) -> None:
    """Evaluate a model on a dataset's test split.

    Example: edgereid eval model.onnx people/ --json
    """
    result = api.evaluate(**arguments)
    if as_json:
        print_json(result)
        return
    label = "re-ranked" if result.reranked else ""
    header = (label, "mAP", "rank-1", "rank-5", "rank-10", "rank-20", "mINP", "queries", "skipped", "gallery")
    print_table(
        header, [_format_score_row(name, scores) for name, scores in {"all": result, **result.modalities}.items()]
    )
    click.echo(f"Protocol: {result.protocol}.\nAP: {result.ap_definition}.")


def _format_score_row(name: str, scores: Scores) -> list[object]:
    percentages = scores.map, scores.rank1, scores.rank5, scores.rank10, scores.rank20, scores.minp
    return [name, *(f"{value:.2f}" for value in percentages), scores.queries, scores.skipped_queries, scores.gallery]
