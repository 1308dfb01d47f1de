"""`splinterjax train`: fit a target to a table, and train certified decoys for it."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
import typer

from splinterjax.cli import tables
from splinterjax.cli.plots import require_plot_path, save_plot
from splinterjax.cli.progress import showing_progress
from splinterjax.cli.runtime import use_every_core
from splinterjax.cli.tables import (
    DecimalOption,
    EncodingOption,
    HeaderOption,
    IgnoreOption,
    LabelOption,
    SkipOption,
    TableFile,
)
from splinterjax.core.names import counted, find_column, listed
from splinterjax.decoys.certificate import require_tau
from splinterjax.decoys.runs import TrainedDecoys, load_run
from splinterjax.decoys.runs.batches import DecoyOptions, fill_folder
from splinterjax.decoys.runs.costs import Size, require_room
from splinterjax.decoys.runs.folder import RunFolder, file_digest
from splinterjax.decoys.runs.trained import causes_of_misses
from splinterjax.decoys.targets import DELTA, fit_target, rows_to_hold_out
from splinterjax.decoys.training import OBJECTIVES
from splinterjax.keys import secret_key
from splinterjax.stats.covariances import DIAGONAL_TYPES
from splinterjax.tables.files import parse_numbers, read_lines

TauOption = Annotated[float, typer.Option(help="The total variation to certify.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seed of the training.")]
Objective = Literal["kl_symmetric", "kl_coupled", "kl_upper", "kl_average", "kl_surrogate"]


def _private(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Differential privacy")


def _component_count(text: str) -> Any:
    if text.lower() == "auto":
        return "auto"
    if not text.isdecimal() or not int(text):
        raise ValueError(f"--components must be a count of 1 or more, or auto, not {text!r}.")
    return int(text)


def _numbers(text: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = [np.nan]
    if not np.isfinite(numbers).all():
        raise ValueError(f"--bounds takes numbers, or lists such as 0,-5,0, and not {text!r}.")
    return numbers


def _privacy(given: dict[str, Any], reading_rows: dict[str, object]) -> dict[str, Any]:
    """Check the options. `reading_rows` holds those that would escape the guarantee, if given."""
    if given["epsilon"] is None:
        if any(value is not None for value in given.values()):
            raise ValueError("--delta, --bounds and --norm are for a private fit. Give --epsilon.")
        return given
    if refused := [option for option, is_given in reading_rows.items() if is_given]:
        raise ValueError(f"{refused[0]} reads the rows without noise, so --epsilon refuses it.")
    if (given["bounds"] is None) == (given["norm"] is None):
        raise ValueError(
            "--epsilon needs either --bounds LOW HIGH or --norm R. Choose them from what you know "
            "of the columns, without looking at the rows."
        )
    bounds = given["bounds"] and [_numbers(end) for end in given["bounds"]]
    return given | {"bounds": bounds, "delta": DELTA if given["delta"] is None else given["delta"]}


def _read_plainly(file: Path, reading: dict[str, Any]) -> dict[str, Any]:
    """The table, as arguments of `fit_target`."""
    table = tables.read_table(file, **reading)
    names = {"names": table.names, "label_name": table.label_name} if table.has_names else {}
    return {"rows": table.values, "labels": table.labels, **names}


def _read_privately(file: Path, reading: dict[str, Any]) -> dict[str, Any]:
    """The same, with each cell read by itself, so that no row changes how another is read."""
    label, ignore = reading["label"], reading["ignore"] or ()
    # A label's position counts the ignored columns too, so then they are set aside afterwards.
    is_position = label is not None and label.lstrip("-").isdecimal()
    layout = {name: reading[name] for name in ("header", "decimal", "skip", "encoding")}
    cells = tables.read_private_table(file, () if is_position else ignore, **layout).cells
    found, names = {}, cells.column_names
    try:
        aside = {names[find_column(column, names)] for column in ignore if is_position}
        if label is not None:
            aside.add(label := names[find_column(label, names)])
            found = {"labels": cells[label].cast("string").fill_null(""), "label_name": label}
    except ValueError as error:
        raise ValueError(f"Cannot read {file}: {error}") from None
    if not (names := [name for name in names if name not in aside]):
        raise ValueError(f"Cannot read {file}: it has no columns left.")
    decimal: Any = reading["decimal"] or "point"
    rows = np.column_stack([parse_numbers(cells[x], decimal, booleans=True) for x in names])
    if (is_bad := np.isnan(rows)).any():
        print(
            f"For you alone, as this count is not private: Dropped {is_bad.any(axis=1).sum():,} of "
            f"{counted(len(rows), 'row')} for cells that are not numbers, in "
            f"{listed(np.compress(is_bad.any(axis=0), names).tolist())}. "
            "--ignore sets a column aside, and --decimal gives the decimal mark.",
            file=sys.stderr,
        )
    return {"rows": rows, "names": names, **found}


def _fit(table: dict[str, Any], privacy: dict[str, Any], seed: int, **options: Any) -> Any:
    """Call `fit_target`, and say what it did."""
    count, dim = table["rows"].shape
    table = table | {"labels": None} if options["classes"] is None else table
    if privacy["epsilon"] is not None:
        if any(len(end) not in (1, dim) for end in privacy["bounds"] or ()):
            raise ValueError(f"--bounds must give one number or {dim} for each end.")
        options |= privacy
        options["bounds"] = privacy["bounds"] and [np.resize(end, dim) for end in privacy["bounds"]]
        target = fit_target(secret_key(), **table, **options)
        print(f"Fitted privately, with ε = {privacy['epsilon']:g} and δ = {privacy['delta']:g}")
        return target
    key, held = jax.random.split(jax.random.key(seed))[0], rows_to_hold_out(count, seed)
    with showing_progress() as progress:
        target = fit_target(key, **table, held_out=held, progress=progress, **options)
    fitted = target.schema.rows or 0
    print(
        f"Fitted {counted(fitted, 'row')}. "
        f"Left out {counted(count - len(held) - fitted, 'row')} that draws could show"
        + (" or of a rare or unlisted class" if options["classes"] else "")
        + (f", and held out {len(held):,} to test the draws" if len(held) else "")
    )
    return target


def _compare(rows: np.ndarray, run: TrainedDecoys, seed: int, report: bool, plot: Any) -> None:
    """Set draws beside the held-out rows. A small table has none, and is only plotted."""
    held = rows_to_hold_out(len(rows), seed)
    real = np.asarray(rows[held] if len(held) else rows, float)
    drawn = run.sample(jax.random.key(seed), len(real)).select(range(run.target.dim))
    draws = np.asarray(drawn, float)
    if report and len(held) and not importlib.util.find_spec("xgboost"):
        print("Draws against held-out rows: not tested; pip install 'splinterjax[audit]'")
    elif report and len(held):
        from splinterjax.audit.leaks.classifier import classifier_test

        test = classifier_test(real, draws, seed=seed)
        print(
            "Draws against held-out rows: a classifier tells them apart with accuracy "
            f"{test.accuracy:.2f} ({test.low:.2f} to {test.high:.2f}; 0.50 is chance)"
        )
    if plot:
        from splinterjax.audit.tables.figure import draw_comparison
        from splinterjax.audit.tables.scales import Scale

        scales = [Scale(name, "number") for name in drawn.column_names]
        save_plot(draw_comparison(real, draws, scales), plot)


def train(
    file: TableFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder for the results.")
    ],
    decoys: Annotated[int, typer.Option(min=1, max=10**6, help="How many decoys to train.")] = 1,
    components: Annotated[
        str, typer.Option(metavar="COUNT|auto", help="Of the target, or of each of its classes.")
    ] = "8",
    covariance: Annotated[
        Literal["full", "diag", "tied", "spherical"],
        typer.Option(help="The form of the target's covariances. diag suits wide tables."),
    ] = "full",
    classes: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="Fit each label listed here, so that draws get labels.",
        ),
    ] = None,
    tau: TauOption = 0.05,
    max_steps: Annotated[int, typer.Option(min=0, max=10**5, help="Steps for each decoy.")] = 500,
    objective: Annotated[
        Objective | None, typer.Option(help="What a decoy minimises, in place of the default.")
    ] = None,
    seed: SeedOption = 0,
    report: Annotated[
        bool | None,
        typer.Option(
            "--report/--no-report", help="Test draws against held-out rows (the default)."
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Draw rows beside draws, in this .png, .svg or .pdf."),
    ] = None,
    epsilon: Annotated[float | None, _private("Fit the target with this ε.")] = None,
    delta: Annotated[float | None, _private("The δ beside ε; 1e-6 unless given.")] = None,
    bounds: Annotated[
        tuple[str, str] | None,
        _private("Clip to these public bounds: numbers, or lists such as 0,-5,0.", "LOW HIGH"),
    ] = None,
    norm: Annotated[float | None, _private("Or clip each row to this public length.")] = None,
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    skip: SkipOption = 0,
    encoding: EncodingOption = None,
) -> None:
    """Fit a target to a table and train decoys. The same command resumes an interrupted run."""
    use_every_core()
    require_tau(tau)
    count = _component_count(components)
    privacy = _privacy(
        {"epsilon": epsilon, "delta": delta, "bounds": bounds, "norm": norm},
        {"--components auto": count == "auto", "--report": report, "--plot": plot},
    )
    require_plot_path(plot)
    if classes and label is None:
        raise ValueError("--classes lists the labels in a column. Name that column with --label.")
    class_names = classes and [line.strip() for line in read_lines(classes) if line.strip()]
    reading: dict[str, Any] = {"label": label, "ignore": ignore or None, "header": header}
    reading |= {"decimal": decimal, "skip": skip, "encoding": encoding}
    fitting = {"components": count, "classes": class_names, "covariance": covariance}
    is_private, table = epsilon is not None, None

    with RunFolder(output) as folder:
        # A checksum of a private table would tell it from its neighbours.
        claim = {"data_sha256": None if is_private else file_digest(file), "seed": seed}
        claim |= privacy | reading | fitting
        # A default is not stored, so that a folder from before its option still matches.
        claim |= {"skip": skip or None, "covariance": None if covariance == "full" else covariance}
        folder.claim_for_target(claim)
        if (target := folder.target()) is not None:
            unread = f" {file} is not read, and no more ε is spent." if is_private else ""
            print(f"Going on from the target in {output}.{unread}", file=sys.stderr)
        else:
            table = (_read_privately if is_private else _read_plainly)(file, reading)
            least = (1 if count == "auto" else count) * len(class_names or [None])
            size = Size(least, table["rows"].shape[1], covariance in DIAGONAL_TYPES)
            require_room(size, decoys, output)
            target = _fit(table, privacy, seed, folder=folder, **fitting)
        was_finished = folder.finished_count() == decoys
        options = DecoyOptions(tau, seed, max_steps, objective and OBJECTIVES[objective])
        with showing_progress() as show:
            results = fill_folder(folder, target, decoys, options, None if was_finished else show)

    certified = int(results["converged"].sum())
    print(f"Target: {counted(target.components, 'component')}, in {folder.target_file}")
    print(f"Decoys: {certified:,} of {decoys:,} within {tau:g}, in {folder.decoys_file}")
    print(f"Certified total variation: at most {results['tv_bound'].max():.4f}", flush=True)
    report = not (was_finished or is_private) if report is None else report
    if certified and (report or plot) and (run := load_run(output)).schema:
        _compare((table or _read_plainly(file, reading))["rows"], run, seed, report, plot)
    if certified < decoys:
        typer.echo(
            f"error: τ = {tau:g} was not reached; {folder.certificates_file} says by which decoys. "
            f"{causes_of_misses(results)} To try other options on this target, delete "
            f"{folder.decoys_file}.",
            err=True,
        )
        raise typer.Exit(1)
