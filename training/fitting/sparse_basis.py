"""A sparse representation of loans as interpolation weights on their fields' nodes.

A loan has weight on two nodes of each field, so a sum of curves, or its gradient, costs loans ×
fields regardless of the column count.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.sparse import csr_array, diags_array, eye_array

from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import Dataset, create_generator
from pdscore.training.fitting.encoding import Encoding

Matrix = NDArray[np.floating]

_BLOCK_CELLS = 1_000_000
"""Loans × fields in each block of the sparse matrices."""
_MIN_FLOAT32_CELLS = 20_000_000
"""From this cell count, interpolation fractions are stored as float32 to save memory."""


def encode(dataset: Dataset, encodings: Sequence[Encoding]) -> "SparseBasis":
    """Locate each loan of `dataset` on the nodes of `encodings`."""
    coded = dict(zip((field.name for field in dataset.fields), dataset.coded, strict=True))
    starts = np.cumsum([0, *(len(encoding.nodes) for encoding in encodings)])
    node = np.empty((len(dataset), len(encodings)), np.int32)
    fraction = np.empty(node.shape, np.float64 if node.size < _MIN_FLOAT32_CELLS else np.float32)
    for rows in _split_into_blocks(*node.shape):
        nodes, fractions = zip(
            *(encoding.nodes.locate(coded[encoding.name][rows]) for encoding in encodings),
            strict=True,
        )
        node[rows], fraction[rows] = np.transpose(nodes) + starts[:-1], np.transpose(fractions)
    return SparseBasis(starts, node, fraction)


class SparseBasis:
    def __init__(self, starts: Ints, node: NDArray[np.int32], fraction: Matrix) -> None:
        """`node` and `fraction` are loans × fields. Node indices are offset by `starts`."""
        self.starts, self._node, self._fraction = starts, node, fraction

    def __len__(self) -> int:
        return len(self._node)

    def multiply(self, values: Floats) -> Floats:
        """Return each loan's sum over its fields, interpolating `values` between nodes."""
        increments = np.diff(values, append=0.0)
        return np.concatenate(
            [
                indicators @ values + fractions @ increments
                for _, indicators, fractions in self._sparse_blocks
            ]
        )

    def sum_by_node(self, row_values: Floats) -> list[Floats]:
        """Sum `row_values` at each field's nodes, dividing each loan between its two nodes."""
        totals, next_node_totals = np.zeros((2, self.starts[-1]))
        for rows, indicators, fractions in self._sparse_blocks:
            totals += indicators.T @ row_values[rows]
            next_node_totals += fractions.T @ row_values[rows]
        totals[1:] += next_node_totals[:-1]
        totals -= next_node_totals
        return [totals[start:stop] for start, stop in pairwise(self.starts.tolist())]

    def compute_gram(self, weights: Floats) -> Floats:
        """Return the weighted Gram matrix of the interpolation weights, nodes × nodes."""
        total = np.zeros((self.starts[-1],) * 2)
        difference = eye_array(len(total), k=1) - eye_array(len(total))
        for rows, indicators, fractions in self._sparse_blocks:
            node_weights = indicators + fractions @ difference
            total += (node_weights.T @ (diags_array(weights[rows]) @ node_weights)).toarray()
        return total

    def select_fields(self, fields: Ints) -> "SparseBasis":
        starts = np.r_[0, np.cumsum(np.diff(self.starts)[fields])]
        node = self._node.take(fields, axis=1)
        node += starts[:-1] - self.starts[fields]
        return SparseBasis(starts, node, self._fraction.take(fields, axis=1))

    def draw_rows(self, weights: Floats, count: int) -> tuple[Ints, Floats]:
        """Draw at most about `count` rows by importance sampling, and return unbiased weights.

        Heavy rows and those with rare values are favoured, so that no column goes unrepresented.
        """
        totals = np.sum(
            [indicators.T @ weights[rows] for rows, indicators, _ in self._sparse_blocks], axis=0
        )
        rarity = np.concatenate(
            [indicators @ (1 / (totals + 1e-12)) for _, indicators, _ in self._sparse_blocks]
        )
        importance = weights * rarity
        probability = np.minimum(importance * (count / max(importance.sum(), 1e-300)), 1.0)
        # Use a seeded generator: a fixed stride could alias with a sorted file's pattern.
        rows = np.flatnonzero(create_generator("rows").random(len(weights)) < probability)
        return rows, weights[rows] / probability[rows]

    def get_field_nodes(self, field: int, rows: Ints | slice = slice(None)) -> tuple[Ints, Matrix]:
        """Return each loan's node index within `field`, and its interpolation fraction."""
        return self._node[:, field][rows] - self.starts[field], self._fraction[:, field][rows]

    def evaluate(
        self, field: int, curves: Floats, rows: Ints | slice, dtype: DTypeLike = np.float32
    ) -> Matrix:
        """Evaluate `curves` (curves × nodes of `field`) at `rows`, and return curves × loans."""
        node, fraction = self.get_field_nodes(field, rows)
        table = curves.astype(dtype)
        if not fraction.any():
            return table.take(node, axis=1)
        node_weights = np.zeros((table.shape[1] + 1, len(node)), dtype)
        cell = node * len(node) + np.arange(len(node))
        node_weights.ravel()[cell] = (1 - fraction).astype(dtype)
        node_weights[1:].ravel()[cell] = fraction.astype(dtype)
        values: Matrix = table @ node_weights[:-1]
        return values

    @cached_property
    def _sparse_blocks(self) -> list[tuple[slice, csr_array, csr_array]]:
        """Views of the same arrays, in blocks so that one small array of ones serves them all."""
        blocks, slices = [], _split_into_blocks(*self._node.shape)
        ones = np.ones(self._node[slices[0]].size)
        for rows in slices:
            node = self._node[rows]
            pointers = np.arange(0, node.size + 1, node.shape[1], dtype=np.int32)
            pair = []
            for data in (ones[: node.size], self._fraction[rows].ravel()):
                # The constructor would copy a view of a larger array.
                matrix = csr_array((len(node), self.starts[-1]))
                matrix.data, matrix.indices, matrix.indptr = data, node.ravel(), pointers
                pair.append(matrix)
            blocks.append((rows, pair[0], pair[1]))
        return blocks


def _split_into_blocks(row_count: int, field_count: int) -> list[slice]:
    size = max(1, _BLOCK_CELLS // field_count)
    return [slice(start, start + size) for start in range(0, row_count, size)]
