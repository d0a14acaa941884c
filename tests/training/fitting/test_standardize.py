import numpy as np
import pytest

from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.fitting.encoding import fit_encodings
from pdscore.training.fitting.sparse_basis import encode
from pdscore.training.fitting.standardize import fit_scales, standardize


@pytest.mark.parametrize("basis", ["curves", "linear"])
@pytest.mark.parametrize("levels", [5, 200])
def test_exact_gram_matches_dense_product(levels, basis):
    rng = np.random.default_rng(0)
    amounts = np.where(rng.random(6_000) < 0.1, np.nan, rng.lognormal(size=6_000))
    shop = CategoryField(name="shop", levels=tuple(f"s{number:03}" for number in range(levels)))
    coded = np.array([amounts, rng.integers(0, levels, 6_000)])
    dataset = Dataset((NumberField(name="amount"), shop), coded, Outcomes(rng.random(6_000) < 0.2))
    encodings, weights = fit_encodings(dataset, basis), rng.random(6_000)
    encoded = encode(dataset, encodings)
    design = standardize(encoded, fit_scales(encodings, encoded, weights, basis))
    dense = design.to_dense(np.arange(6_000), np.float64)
    assert design.compute_exact_gram(weights) == pytest.approx(
        (dense * weights) @ dense.T, abs=0.05
    )
