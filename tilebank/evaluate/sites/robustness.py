"""How strongly vectors carry the site: PathoROB's robustness index (Kömen et al., arXiv:2507.17845)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NEIGHBOURS = 10  # one number for every encoder, so that they compare


class Robustness(NamedTuple):
    """What the samples' nearest neighbours in other patients have in common with them. `_chance` is for any others.

    `robustness` looks at the neighbours that share just one of the class and the site, and is the share that it is
    the class for. It is undefined unless both kinds exist. `same_site` is the share of all neighbours of the same site.
    """

    robustness: float
    robustness_chance: float
    same_site: float
    same_site_chance: float


def robustness(vectors: NDArray, classes: NDArray, sites: NDArray, people: NDArray, k: int = NEIGHBOURS) -> Robustness:
    """Neighbours are by cosine."""
    vectors = vectors.astype(np.float64)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    same_class, same_site, same_person = (values[:, None] == values for values in (classes, sites, people))
    others, nearest = ~same_person, np.zeros_like(same_person)
    distances = np.where(others, -(vectors @ vectors.T), np.inf)
    np.put_along_axis(nearest, np.argpartition(distances, min(k, len(vectors)) - 1)[:, :k], True, axis=1)
    nearest &= others

    def share(kind: NDArray, among: NDArray) -> float:
        return float(kind[among].mean()) if among.any() else np.nan

    one_of_two = same_class != same_site
    if not 0 < (by_chance := share(same_class, others & one_of_two)) < 1:
        by_chance = np.nan
    index = np.nan if np.isnan(by_chance) else share(same_class, nearest & one_of_two)
    return Robustness(index, by_chance, share(same_site, nearest), share(same_site, others))
