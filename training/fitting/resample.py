"""Rebalancing, sampling and reweighting of training rows."""

from dataclasses import replace

import numpy as np

from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Dataset, Outcomes, create_generator
from pdscore.training.options import Resample

NEIGHBOURS = 5
_MAX_SYNTHETIC_ROWS, _MAX_PARENTS = 100_000, 20_000


def resample(dataset: Dataset, mode: Resample, rng: np.random.Generator) -> Dataset:
    """Rebalance by `mode`. Each class gets the minority's weight: copies add no information."""
    if mode == "none":
        return dataset
    defaults, weights = dataset.outcomes.defaults, dataset.outcomes.loan_weights.copy()
    minority, majority = sorted((np.flatnonzero(defaults), np.flatnonzero(~defaults)), key=len)
    class_weight, deficit = weights[minority].sum(), len(majority) - len(minority)
    if mode == "under":
        dataset = dataset.take(
            np.sort(np.r_[minority, rng.choice(majority, len(minority), replace=False)])
        )
    elif mode == "over":
        # An integer weight is equivalent to that many copies.
        weights *= 1 + np.bincount(rng.choice(minority, deficit), minlength=len(dataset))
        dataset = dataset.replace_weights(weights)
    elif mode == "smote" and deficit:
        dataset = _add_smote_rows(dataset, minority, deficit, rng)
    defaults, weights = dataset.outcomes.defaults, dataset.outcomes.loan_weights
    return dataset.replace_weights(
        weights * (class_weight / np.bincount(defaults, weights))[defaults.astype(int)]
    )


def draw_by_outcome(outcomes: Outcomes, count: int) -> tuple[Ints, Floats]:
    """Return at most `count` rows, up to half from the minority, and their sampling weights."""
    defaults, weights = outcomes.defaults, outcomes.loan_weights.copy()
    order = create_generator("by outcome").permutation(len(defaults))
    minority, majority = sorted((order[defaults[order]], order[~defaults[order]]), key=len)
    minority_sample = minority[: count // 2]
    majority_sample = majority[: count - len(minority_sample)]
    for sampled_rows, class_rows in ((minority_sample, minority), (majority_sample, majority)):
        weights[sampled_rows] *= weights[class_rows].sum() / weights[sampled_rows].sum()
    rows = np.sort(np.r_[minority_sample, majority_sample])
    return rows, weights[rows]


def scale_to_effective_size(dataset: Dataset) -> Dataset:
    """Rescale the weights of `dataset` to sum to its effective sample size.

    That is the number of unweighted loans that would give as precise a default rate.
    """
    weights = dataset.outcomes.weights
    if weights is None:
        return dataset
    weights = weights / weights.mean()
    squares = (dataset.outcomes.defaults - dataset.outcomes.rate) ** 2
    return dataset.replace_weights(weights * (weights @ squares) / (weights**2 @ squares))


def _add_smote_rows(
    dataset: Dataset, minority: Ints, deficit: int, rng: np.random.Generator
) -> Dataset:
    """Add SMOTE rows, each interpolated between a parent and one of its nearest neighbours.

    Categories, nulls and special codes are copied from the parent, and integers stay integers.
    """
    from sklearn.neighbors import NearestNeighbors

    parents = dataset.take(rng.permutation(minority)[:_MAX_PARENTS])
    is_regular = np.array(
        [_is_regular_number(*column) for column in zip(dataset.fields, parents.coded, strict=True)]
    )
    search = NearestNeighbors(n_neighbors=min(NEIGHBOURS, len(parents) - 1))
    neighbours = search.fit(_compute_coordinates(parents, is_regular)).kneighbors(
        return_distance=False
    )
    count = min(deficit, _MAX_SYNTHETIC_ROWS)
    parent = rng.integers(len(parents), size=count)
    partner = neighbours[parent, rng.integers(neighbours.shape[1], size=count)]
    start, end = parents.coded[:, parent], parents.coded[:, partner]
    fraction = rng.random(count)
    blend = (1 - fraction) * start + fraction * end
    is_integer = (~is_regular | (parents.coded == parents.coded.round())).all(axis=1)
    blend[is_integer] = blend[is_integer].round()
    is_blend_regular = np.array(
        [_is_regular_number(*column) for column in zip(dataset.fields, blend, strict=True)]
    )
    synthetic = np.where(
        is_regular[:, parent] & is_regular[:, partner] & is_blend_regular, blend, start
    )
    outcomes = Outcomes(
        np.r_[dataset.outcomes.defaults, parents.outcomes.defaults[parent]],
        np.r_[
            dataset.outcomes.loan_weights, parents.outcomes.loan_weights[parent] * deficit / count
        ],
    )
    return replace(dataset, coded=np.hstack([dataset.coded, synthetic]), outcomes=outcomes)


def _is_regular_number(field: Field, coded: Floats) -> Bools:
    if isinstance(field, CategoryField):
        return np.zeros(len(coded), bool)
    mask: Bools = ~np.isnan(coded) & ~np.isin(coded, field.special)
    return mask


def _compute_coordinates(dataset: Dataset, is_regular: Bools) -> Floats:
    """Return loans × coordinates: standardized numbers, and indicators of frequent states."""
    coordinates = []
    for field in np.argsort([field.name for field in dataset.fields]):
        coded, mask = dataset.coded[field], is_regular[field]
        position = np.zeros(len(coded))
        if mask.any():
            numbers = coded[mask] / (np.abs(coded[mask]).max() or 1.0)
            position[mask] = (numbers - numbers.mean()) / (numbers.std() or 1.0)
        states = np.nan_to_num(coded, nan=np.inf)
        values, counts = np.unique(states[~mask], return_counts=True)
        coordinates += [position, *(states == values[np.argsort(-counts)[:20], None])]
    return np.transpose(coordinates)
