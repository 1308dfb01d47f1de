"""Errors and refusals of `inverse` and `solve`: `python -m benchmarks.accuracy.inverse`."""

import argparse

import jax
import numpy as np
from sklearn.datasets import load_digits, load_sample_image
from sklearn.metrics.pairwise import rbf_kernel

import splinterjax as sj


def with_spectrum(values, rng):
    """A matrix with these singular values, between dense uniformly random rotations."""
    factors = np.linalg.qr(rng.standard_normal((2, len(values), len(values))))
    left, right = factors.Q * np.sign(np.diagonal(factors.R, axis1=1, axis2=2))[:, None]
    return left * values @ right


def matrices(n, rng):
    """One n×n matrix of each kind, for n up to 427."""
    gaussian = rng.standard_normal((n, n))
    photograph = load_sample_image("china.jpg").mean(axis=2)
    strips = np.lib.stride_tricks.sliding_window_view(photograph, n, axis=1)[:, ::16]
    return {
        "Gaussian": gaussian,
        "diagonal": np.diag(np.geomspace(1, 1e3, n)),
        "permutation": rng.permutation(np.eye(n)),
        "sparse": gaussian * (rng.random((n, n)) < 3 / n) + np.eye(n),
        "triangular": np.triu(gaussian) / n**0.5 + np.eye(n),
        "image": photograph[-n:, :n],
        "kernel": rbf_kernel(load_digits().data[:n], gamma=1e-4) + 1e-3 * np.eye(n),
        "covariance": np.atleast_2d(np.cov(strips.reshape(-1, n).T)),
        "two clusters of singular values": with_spectrum(1e5 ** (np.arange(n) % 2), rng),
    }


def allowance(matrix):
    """The relative error that `inverse` and `solve` promise."""
    condition = np.linalg.cond(matrix.astype(np.float64))
    return max(10 * condition, 100) * np.finfo(matrix.dtype).eps


def exact_inverse(matrix):
    """NumPy's float64 inverse, after a Newton step in extended precision if that is needed."""
    inverse = np.linalg.inv(matrix.astype(np.float64))
    if matrix.dtype != np.float64:
        return inverse
    residual = np.eye(len(matrix)) - matrix.astype(np.longdouble) @ inverse
    return inverse + inverse @ residual.astype(np.float64)


def relative_error(result, exact):
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


@jax.jit
def outsource(key, matrix, rhs):
    splinters, secret = sj.splint_matrix(key, matrix)
    reply = sj.respond(key, sj.Inverter(), splinters)
    return sj.unsplint(secret, reply), secret.solve(reply, rhs)


def shares_of_allowance(keys, original, dtype, rng):
    """Each key's error in the inverse and in a solution; NaN where it was refused."""
    for scale, some in zip((1e-6, 1e-3, 1, 1e3, 1e6), keys.reshape(5, -1), strict=True):
        matrix = (original * scale).astype(dtype)
        # A right-hand side of this form defeats multiplying by the inverse.
        rhs = (matrix @ rng.standard_normal((len(matrix), 1))).astype(dtype)
        exact, limit = exact_inverse(matrix), allowance(matrix)
        solution = exact @ rhs
        solution += exact @ (rhs - matrix.astype(np.longdouble) @ solution).astype(np.float64)
        for key in some:
            results = map(np.asarray, outsource(key, matrix, rhs))
            yield np.array(list(map(relative_error, results, (exact, solution)))) / limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[7, 64, 257])
    sizes = parser.parse_args().sizes
    jax.config.update("jax_enable_x64", True)
    keys, rng = jax.random.split(sj.secret_key(bytes(32)), 100), np.random.default_rng(0)
    cases = [matrices(n, rng) for n in sizes]
    print("| Matrix | Largest cond | Type | Inverse | Solve | Refused |\n" + "| --- " * 6 + "|")
    for kind in cases[0]:
        condition = max(np.linalg.cond(case[kind]) for case in cases)
        for dtype in ("float32", "float64"):
            runs = (shares_of_allowance(keys, case[kind], dtype, rng) for case in cases)
            shares = np.array([share for run in runs for share in run])
            inverse, solve = np.nanmax(shares, axis=0)
            refused = f"{np.isnan(shares).any(axis=1).sum()} of {len(shares)}"
            print(
                f"| {kind} | {condition:.0e} | {dtype} | {inverse:.3f} | {solve:.3f} | {refused} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
