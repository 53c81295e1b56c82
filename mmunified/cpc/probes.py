"""Classifiers on frozen features. Each maps a labelled bank, (N, D), and queries to classes."""

import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)


def knn_probe(
    bank: Tensor, labels: Tensor, queries: Tensor, k: int = 200, temperature: float = 0.1
) -> Tensor:
    """The ``k`` nearest by cosine vote, with weight exp(cosine / temperature).

    In a small bank, ``k`` is at most half of a mean class.
    """
    classes = int(labels.max()) + 1
    k = max(1, min(k, len(bank) // (2 * classes)))
    bank, found = F.normalize(bank), []
    for some in F.normalize(queries).split(256):  # to bound the memory
        cosines, nearest = (some @ bank.T).topk(k)
        votes = some.new_zeros(len(some), classes)
        found.append(votes.scatter_add(1, labels[nearest], (cosines / temperature).exp()).argmax(1))
    return torch.cat(found)


def linear_probe(bank: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Logistic regression on standardised features. A fifth of the bank chooses its L2 penalty."""
    mean, deviation = bank.mean(0), bank.std(0, correction=0) + 1e-6
    bank, queries = (F.pad((x - mean) / deviation, (0, 1), value=1.0) for x in (bank, queries))
    held = labels.argsort(stable=True).argsort() % 5 == 4
    weights = bank.new_zeros(bank.shape[1], int(labels.max()) + 1)
    trials = []
    for penalty in _PENALTIES:  # Each starts from the one before.
        weights = fit_logistic(bank[~held], labels[~held], penalty, weights)
        right = ((bank[held] @ weights).argmax(1) == labels[held]).sum().item()
        trials.append((right, penalty, weights))
    _, penalty, weights = max(trials, key=lambda trial: trial[:2])
    return (queries @ fit_logistic(bank, labels, penalty, weights)).argmax(1)


@torch.enable_grad()
def fit_logistic(features: Tensor, labels: Tensor, penalty: float, start: Tensor) -> Tensor:
    """The (D, K) weights. The last feature is the constant, whose weights have no penalty."""
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = (
            F.cross_entropy(features @ weights, labels) + penalty / 2 * weights[:-1].square().sum()
        )
        loss.backward()
        return loss

    optimizer.step(objective)
    return weights.detach()
