"""HEST's regression of gene expression on tile vectors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

Array = NDArray[Any]

COMPONENTS = 256
GENES = 50
MIN_SHARE = 0.1  # of a section's spots in which a gene must be seen


def ridge_pipeline(rows: int, width: int, genes: int) -> Pipeline:
    """Build HEST's pipeline: scaling, PCA and ridge regression.

    There is no intercept, as in HEST, so predictions lack each gene's mean. Pearson's r does not need it.
    """
    components = min(COMPONENTS, rows, width)
    ridge = Ridge(100 / (components * genes), solver="lsqr", fit_intercept=False, max_iter=1000)
    return make_pipeline(StandardScaler(), PCA(components, random_state=1), ridge)


def variable_genes(expression: Array, rows: Array, sections: Array) -> Array:
    """The columns of highest variance among `rows`. Genes seen widely in each of those rows' sections come first."""
    sums, squares = np.zeros(expression.shape[1]), np.zeros(expression.shape[1])
    common = np.True_
    for section in np.unique(sections[rows]):
        values = expression[rows[sections[rows] == section]]
        sums += values.sum(0, dtype=float)
        squares += np.einsum("ij,ij->j", values, values, dtype=float)
        common = common & (np.count_nonzero(values, axis=0) >= MIN_SHARE * len(values))
    return np.sort(np.lexsort((sums**2 / len(rows) - squares, ~common))[:GENES])
