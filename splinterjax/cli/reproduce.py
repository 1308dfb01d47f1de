"""`splinterjax reproduce`: run the source paper's experiments, and save their figures."""

import json as json_format
from pathlib import Path
from typing import Annotated, Any

import typer

from splinterjax.cli.plots import save_plot
from splinterjax.core.files import atomically
from splinterjax.published.compare.report import environment


def _several(text: str) -> Any:
    return typer.Option(metavar="NAME", help=f"{text} Can be repeated.", show_default="all")


def reproduce(
    data: Annotated[
        Path, typer.Option(file_okay=False, help="The data sets. Missing ones are downloaded here.")
    ] = Path("data"),
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder for the figures.")
    ] = Path("figures"),
    part: Annotated[
        list[str] | None, _several("accuracy, divergence, recipes, labels, portrait or recovered.")
    ] = None,
    dataset: Annotated[list[str] | None, _several("EEG, Avila or Skin.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seed of the experiments.")] = 0,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Download from here, and not from UCI.")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write the tables to this file.")
    ] = None,
) -> None:
    """Run the paper's experiments on EEG, Avila and Skin. Print tables, and save figures."""
    from splinterjax.published import experiments  # `--help` needs no extra

    output.mkdir(parents=True, exist_ok=True)
    if json and not json.parent.is_dir():
        raise ValueError(f"--json must name a file in an existing folder, not {json}.")
    given = {"parts": part, "sets": dataset, "mirror": mirror}
    options: dict[str, Any] = {name: value for name, value in given.items() if value}
    report: dict[str, Any] = {"environment": environment("scikit-learn", "xgboost", "xgboost-cpu")}
    for result in experiments.reproduce(data, seed=seed, **options):
        print(f"{result}\n", flush=True)
        report[result.name] = result.table
        if result.figure:
            save_plot(result.figure, picture := output / f"paper-{result.name}.png")
            print(f"Saved {picture}\n", flush=True)
        if json:
            with atomically(json) as partial:
                partial.write_text(json_format.dumps(report, indent=1), encoding="utf-8")
