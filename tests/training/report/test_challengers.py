import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from pdscore.scoring.odds import sigmoid
from pdscore.training.data.dataset import Outcomes
from pdscore.training.report.challengers import fit_lasso
from tests.training.datasets import build_frame, train_model


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("degrees_of_freedom", [30, 2])
def test_lasso_matches_strict_tolerance_fit(weighted, degrees_of_freedom):
    random = np.random.default_rng(0)
    rows = random.standard_t(degrees_of_freedom, (1_500, 12)) + random.normal(size=(1_500, 1))
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    defaults = random.random(1_500) < sigmoid(1.5 * rows[:, 0] - rows[:, 1] - 2.5)
    weights = random.uniform(0.2, 3, 1_500) if weighted else np.ones(1_500)
    penalties = np.array([1_000, 40, 10, 2])
    outcomes = Outcomes(defaults, 7 * weights)
    model = LogisticRegression(l1_ratio=1, solver="liblinear", intercept_scaling=1e3, tol=1e-7)
    for penalty in penalties:
        lasso = fit_lasso(rows.astype(np.float32), outcomes, penalty)
        actual = np.r_[lasso.intercept_, lasso.coef_[0]]
        model.set_params(C=1 / penalty, max_iter=2_000, random_state=0)
        model.fit(rows, defaults, weights / weights.mean())
        assert actual == pytest.approx(np.r_[model.intercept_, model.coef_[0]], abs=0.02)


def test_linear_challengers_see_a_field_with_fixed_points():
    x, z = np.random.default_rng(0).normal(size=(2, 1_500))
    columns = {"x": x, "home": np.where(z > 0, "rent", "own")}
    loans = build_frame(columns, x / 4 + 2 * (z > 0) - 2)
    model = train_model(loans, fields={"home": {"points": {"own": 0, "rent": -58}}}, pairs=0)
    aucs = [row["auc"] for row in model.build_report(loans, challengers=True).data["challengers"]]
    assert aucs[:3] == pytest.approx([model.metrics.auc] * 3, abs=0.03)
