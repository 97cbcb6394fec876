"""Powers and products of the columns (ESL 5.1)."""

import collections
import itertools
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.run import run_light
from ..._contract.sample import Sample, unlabelled_sample
from ..._contract.settings import size, switch
from ..._contract.status import ok_status
from ..._contract.tables.expressions import in_formulas
from ..._contract.tables.schema import Schema
from .some_columns import on_columns
from .standardize import Standardizer, fit_standardizer
from .step import Step, require_room

_HIGHEST_DEGREE = 50


class PolynomialFeatures(Step, kind="polynomial_features"):
    """Every monomial, of degree 1 to `degree`, in the columns that `columns` gives."""

    columns: Standardizer
    degree: int = eqx.field(static=True)

    @property
    def n_features(self) -> int:
        return self.columns.n_features

    @property
    def _outputs(self) -> Schema:
        names = self.schema.column_names(self.n_features)
        monomials = (
            collections.Counter(product).items()
            for degree in range(1, self.degree + 1)
            for product in itertools.combinations_with_replacement(names, degree)
        )
        return Schema(
            tuple("*".join(x + f"^{k}" * (k > 1) for x, k in m) for m in monomials)
        )

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m q"]:
        _require_room(X.shape, self.degree)
        Z = self.columns.output(X)
        blocks, last = [Z], np.arange(self.n_features)
        for _ in range(1, self.degree):
            # Each monomial is extended by its last column, and by every later one.
            counts = self.n_features - last
            parent = np.repeat(np.arange(len(last)), counts)
            last = np.arange(len(parent)) - counts.cumsum()[parent] + self.n_features
            blocks.append(blocks[-1][:, parent] * Z[:, last])
        return jnp.concatenate(blocks, axis=1)


@in_formulas
def polynomial_features(
    X: Any,
    degree: int = 2,
    *,
    standardize: bool = True,
    columns: Any = None,
    sample_weight: Any = None,
) -> PolynomialFeatures:
    """All powers and cross terms up to `degree`, without the constant (ESL 5.1).

    `X` is (n, p), and `transform` gives C(p + degree, degree) - 1 columns, ordered as
    a, b, a², ab, b², a³, ... They are monomials of the standardised columns, which with
    an intercept span the same polynomials as raw powers and do not lose them to
    rounding. `standardize=False` gives the raw powers. The step is differentiable in `X`
    and `sample_weight`. `columns` is as in `bspline`.

    >>> step = esl.polynomial_features(X[:, :2], degree=2, standardize=False)
    >>> print(step.transform([[2.0, 3.0]]))
    [[2. 3. 4. 6. 9.]]
    """
    degree, scaled = (
        size("degree", degree, most=_HIGHEST_DEGREE),
        switch("standardize", standardize),
    )

    def learn(sample: Sample) -> PolynomialFeatures:
        _require_room(sample.X.shape, degree)
        return run_light(_fit, sample, degree=degree, scaled=scaled)

    return on_columns(learn, unlabelled_sample(X, sample_weight), columns)


def _require_room(shape: tuple[int, ...], degree: int) -> None:
    n_columns = math.comb(shape[1] + degree, degree) - 1
    require_room(shape[0], n_columns, "Lower degree, expand fewer columns")


def _fit(data: Data, *, degree: int, scaled: bool) -> PolynomialFeatures:
    zero = jnp.zeros_like(data.unmasked_X[0])
    as_given = Standardizer(ok_status(), zero, zero, zero + 1)
    return PolynomialFeatures(
        ok_status(), fit_standardizer(data) if scaled else as_given, degree
    )
