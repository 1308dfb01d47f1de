"""`splinterjax demo`: from a table to a certified decoy, and on to private inner products."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer
from rich.console import Console

from splinterjax.cli.tables import (
    DecimalOption,
    EncodingOption,
    HeaderOption,
    IgnoreOption,
    LabelOption,
    SkipOption,
    read_table,
)
from splinterjax.cli.train import SeedOption, TauOption
from splinterjax.core.numerics import ceil_div
from splinterjax.decoys import Stop, fit_decoy
from splinterjax.decoys.certificate import require_tau
from splinterjax.decoys.runs.costs import Size, require_working_memory
from splinterjax.keys import secret_key
from splinterjax.schemes.statistical.scheme import Statistical
from splinterjax.servers.database import Database
from splinterjax.stats.em.fit import fit_mixture
from splinterjax.stats.mixture import random_mixture
from splinterjax.tasks.products import inner_products

_QUERIES = 64
_RECORDS = 2**14


@contextlib.contextmanager
def _stage(title: str) -> Iterator[None]:
    start = time.perf_counter()
    with Console(stderr=True).status(title):
        yield
    print(f"  ({time.perf_counter() - start:.1f} s, any compilation included)")


def _worst_error(scores: jax.Array, queries: np.ndarray, records: np.ndarray) -> str:
    answered = np.isfinite(scores).all(axis=1)
    scale = np.outer(*(np.linalg.norm(rows, axis=1) for rows in (queries, records)))
    errors = np.abs(np.asarray(scores) - queries @ records.T) / np.where(scale > 0, scale, 1)
    refused = "" if answered.all() else f"; {np.sum(~answered)} queries refused as inexact"
    return f"worst error {errors[answered].max(initial=0):.1e} of ‖x‖‖y‖{refused}"


def demo(
    file: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="A table. Without one, it makes one up."),
    ] = None,
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    skip: SkipOption = 0,
    encoding: EncodingOption = None,
    components: Annotated[int, typer.Option(min=1, help="Components of the target.")] = 8,
    tau: TauOption = 0.05,
    seed: SeedOption = 0,
) -> None:
    """Train a decoy for a table, query its rows privately, and compare with the plain product."""
    require_tau(tau)
    table_key, target_key, decoy_key = jax.random.split(jax.random.key(seed), 3)
    if file is None:
        require_working_memory(Size(components, 10, False))
        print("No file given, so this generates a table from a random mixture.")
        rows = np.asarray(random_mixture(table_key, 10, components).sample(table_key, 10_000))
    else:
        rows = read_table(file, label, ignore, header, decimal, skip, encoding).values
        require_working_memory(Size(components, rows.shape[1], False))
    print(f"Table: {len(rows):,} rows of {rows.shape[1]}, on {jax.devices()[0].device_kind}")

    with _stage("Fitting the target"):
        fit = fit_mixture(target_key, rows, min(components, len(rows)))
        print(
            f"Target: {fit.mixture.components} components after {fit.steps} EM steps, "
            f"log-likelihood {fit.log_likelihood:.3f} per row"
        )
    with _stage("Training a decoy"):
        run = fit_decoy(decoy_key, fit.mixture, tau=tau)
        print(
            f"Decoy: certified total variation at most {run.tv_bound:.4f} after {run.steps} steps"
        )
    if not run.converged:
        typer.echo(f"error: τ = {tau:g} was not reached. {Stop(int(run.stop)).cause}", err=True)
        raise typer.Exit(1)

    queries, records = (
        np.asarray(rows[:: ceil_div(len(rows), most)], np.float64) for most in (_QUERIES, _RECORDS)
    )
    database = Database.from_records(records, public=True)
    print(f"Private inner products of {len(queries)} rows with {len(records):,} records:")
    with _stage("Splintering"):
        # Under jit, a query that is too unlike the target gives NaN and spares the others.
        scores = jax.jit(inner_products)(
            secret_key(), queries, database, Statistical(fit.mixture, run.mixture)
        )
        print(f"Statistical splinters: {_worst_error(scores, queries, records)}")
        print("  They hide the queries perfectly, but show the target and give away the records.")
    with _stage("Splintering"):
        scores = inner_products(secret_key(), queries, database)
        print(f"Lattice splinters, the default: {_worst_error(scores, queries, records)}")
