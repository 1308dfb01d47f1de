"""The objectives that can be compared, each in the forms that the methods need."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from splinterjax.decoys import init_decoy, step_decoy
from splinterjax.published.compare import powell
from splinterjax.published.compare.formulas import Moments, to_numpy
from splinterjax.published.em import init_modified_em, step_modified_em
from splinterjax.stats.divergences import kl_coupled, kl_surrogate, kl_symmetric
from splinterjax.stats.mixture import Mixture

_EM_DRAWS = 2**15


class Recipe(NamedTuple):
    """One objective. The first three fields are for optax, and the rest for Powell."""

    draw: Callable[[Mixture], Any]
    init: Callable[[Array, Mixture, Any], Any]
    step: Callable[[Any, Mixture, Any], Any]
    in_numpy: Callable[[Moments, Moments], powell.Divergence]
    compiled: Callable[[Mixture, Mixture], Array]
    trainer: Callable[[powell.Divergence, Any, Any], Iterator[Moments]]


def _descending(objective: Callable[..., Array], in_numpy: Callable[..., Any]) -> Recipe:
    return Recipe(
        draw=lambda target: None,
        init=lambda key, target, _: init_decoy(key, target),
        step=lambda state, target, _: step_decoy(state, target, objective=objective)[0],
        in_numpy=in_numpy,
        compiled=jax.jit(objective),
        trainer=lambda divergence, state, _: powell.descend(divergence, to_numpy(state.mixture)),
    )


RECIPES = {
    "coupled": _descending(kl_coupled, powell.kl_coupled),
    "symmetric": _descending(kl_symmetric, powell.kl_symmetric),
    "paper": Recipe(
        draw=lambda target: target.sample(jax.random.key(0), _EM_DRAWS),
        init=lambda key, target, rows: init_modified_em(key, target, rows[: 4 * target.dim + 8]),
        step=lambda state, target, rows: step_modified_em(state, target, rows)[0],
        in_numpy=powell.kl_surrogate,
        compiled=jax.jit(kl_surrogate),
        trainer=lambda divergence, state, rows: powell.modified_em(
            divergence, to_numpy(state.mixture), state.samples, np.asarray(rows, np.float64)
        ),
    ),
}
