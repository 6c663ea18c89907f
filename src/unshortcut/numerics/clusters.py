"""k-means."""

import warnings

import torch
from torch import Tensor


def k_means(points: Tensor, count: int, generator: torch.Generator, starts: int = 5) -> Tensor:
    """Each point's cluster, from the best of several runs. Cluster 0 is the largest."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    seed = int(torch.randint(2**31, (), generator=generator))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found = KMeans(min(count, len(points)), n_init=starts, max_iter=25, random_state=seed).fit(points.cpu())
    nearest = torch.from_numpy(found.labels_).long()
    return nearest.bincount().argsort(descending=True, stable=True).argsort()[nearest]
