import numpy as np
import polars as pl
import pytest
from scipy.optimize import LinearConstraint, minimize
from scipy.special import expit, logit
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.training.fitting import candidate, fit
from pdscore.training.fitting.fitted import compute_standardized_columns
from pdscore.training.fitting.pca import compute_principal_components
from pdscore.training.io.coding import encode_table
from pdscore.training.io.reading import read_table
from tests.training.datasets import (
    build_frame,
    generate_loans,
    mark_slow_cases,
    predict_raw_pd,
    train_model,
)


def compute_columns(model, frame):
    coded = encode_table(read_table(frame), model.fields)
    return compute_standardized_columns(model.artifact.pipeline, model.fields, coded)


def fit_rotation(numbers):
    standardized = (numbers - numbers.mean(axis=0)) / numbers.std(axis=0)
    return compute_principal_components(standardized, np.ones(len(numbers)))


def test_pca_matches_us_arrests_reference(public_data):
    numbers = pl.read_csv(public_data / "USArrests.csv").drop("State").to_numpy()
    rotation = fit_rotation(numbers)
    assert rotation.eigenvalues == pytest.approx([2.4802, 0.9898, 0.3566, 0.1734], abs=5e-5)
    assert rotation.eigenvalues / 4 == pytest.approx([0.6201, 0.2474, 0.0891, 0.0434], abs=5e-5)
    assert rotation.loadings[0] == pytest.approx([0.5359, 0.5832, 0.2782, 0.5434], abs=5e-5)
    scores = (numbers - numbers.mean(axis=0)) / numbers.std(axis=0, ddof=1) @ rotation.loadings.T
    assert scores[0, 0] == pytest.approx(0.9757, abs=5e-5)
    assert np.cov(scores.T) == pytest.approx(np.diag(rotation.eigenvalues), abs=1e-12)


def test_pca_matches_treasury_yields_reference(public_data):
    tenors = ["3 Mo", "6 Mo", "1 Yr", "2 Yr", "3 Yr", "5 Yr", "7 Yr", "10 Yr"]
    yields = pl.read_csv(public_data / "treasury_yields.csv", columns=tenors).drop_nulls()
    fractions = fit_rotation(yields.to_numpy()).eigenvalues / 8
    assert len(yields) == 8_004
    assert fractions[:3] == pytest.approx([0.9649, 0.0330, 0.0017], abs=5e-5)


@pytest.mark.parametrize(("components", "penalty"), [(4, 1.0), (11, 30.0), (16, 0.01)])
def test_linear_basis_matches_scikit_learn_pipeline(components, penalty):
    frame = generate_loans().drop("months_employed", "months_since_late")
    model = train_model(frame, basis="linear", components=components, penalty=penalty, holdout=0)
    reference = make_pipeline(
        make_column_transformer(
            (OneHotEncoder(sparse_output=False), ["home", "purpose"]), remainder="passthrough"
        ),
        StandardScaler(),
        PCA(components, svd_solver="full"),
        LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-12),
    ).fit(frame.drop("y"), frame["y"])
    expected = reference.predict_proba(frame.drop("y"))[:, 1]
    assert predict_raw_pd(model, frame) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "settings", mark_slow_cases([{}, {"basis": "linear"}, {"components": 20, "base_rate": 0.03}])
)
def test_collapsed_model_matches_pipeline(settings):
    frame = generate_loans().with_columns(
        y=(pl.col("y") == 1) ^ ((pl.col("home") == "own") & (pl.col("term_months") == 60)),
        enquiries=pl.when(pl.int_range(pl.len()) % 9 == 0).then(-9).otherwise("enquiries"),
    )
    model = train_model(frame, holdout=0, fields={"enquiries": {"special": [-9]}}, **settings)
    pipeline, calibrator = model.artifact.pipeline, model.artifact.pipeline.calibrator
    scores = compute_columns(model, frame) @ np.transpose(pipeline.loadings)
    raw = pipeline.intercept + scores @ pipeline.weights
    expected = calibrator.slope * raw + calibrator.intercept + calibrator.base_rate_shift
    assert logit(model.predict_pd(frame)) == pytest.approx(expected, abs=1e-9)
    average = np.average(
        expected, weights=np.exp(calibrator.base_rate_shift * frame["y"].to_numpy())
    )
    assert model.artifact.model.baseline == pytest.approx(average, abs=1e-9)
    assert settings or model.artifact.model.pairs


@pytest.mark.parametrize("basis", mark_slow_cases(["linear", "curves"]))
def test_predictions_are_invariant_to_column_scale(basis):
    frame = generate_loans()
    scaled = frame.with_columns(pl.col("utilisation", "enquiries") * 10_000)
    expected = train_model(frame, basis=basis).predict_pd(frame)
    assert train_model(scaled, basis=basis).predict_pd(scaled) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("basis", ["curves", "linear"])
def test_signal_in_the_smallest_component_is_found(basis):
    first, noise = np.random.default_rng(0).normal(size=(2, 4_000))
    second = 0.92 * first + (1 - 0.92**2) ** 0.5 * noise
    true_log_odds = 4 * (first - second) - 2
    frame = build_frame({"a": first, "b": second}, true_log_odds)
    model = train_model(frame[:2_000], basis=basis)
    best = roc_auc_score(frame["y"][2_000:], true_log_odds[2_000:])
    assert roc_auc_score(frame["y"][2_000:], model.predict_pd(frame[2_000:])) > best - 0.01
    assert train_model(frame, basis="linear", components=1).metrics.auc < 0.56


@pytest.mark.system
def test_model_file_is_independent_of_core_count(monkeypatch):
    def train_model_json(**settings):
        return train_model(generate_loans(), **settings).artifact.serialize_files()["model.json"]

    expected = train_model_json()
    monkeypatch.setattr(fit, "cpu_count", lambda: 1)
    assert train_model_json() == expected != train_model_json(seed=1)


@pytest.mark.system
def test_pairs_are_selected_only_for_true_interactions():
    a, b, c = np.random.default_rng(0).normal(size=(3, 8_000))
    columns = {"a": a, "b": b, "c": c, "flag": c > 0.5, "other": np.roll(c, 1) > 0}
    true_log_odds = 1.5 * np.tanh(a) * np.tanh(b) + 2.0 * (columns["flag"] ^ columns["other"]) - 2.5
    frame = build_frame(columns, true_log_odds)
    model = train_model(frame[:4_000])
    pair_fields = {(pair.left.field, pair.right.field) for pair in model.artifact.model.pairs}
    assert ("a", "b") in pair_fields
    assert np.corrcoef(logit(model.predict_pd(frame[4_000:])), true_log_odds[4_000:])[0, 1] > 0.95
    assert not train_model(frame, pairs=0).artifact.model.pairs
    assert len(train_model(frame, pairs=1).artifact.model.pairs) == 1
    assert not train_model(build_frame(columns, a + b**2 - 3)).artifact.model.pairs


@pytest.mark.parametrize("settings", mark_slow_cases([{}, {"basis": "linear"}, {"components": 30}]))
def test_declared_directions_hold_exactly_even_against_the_data(settings):
    frame = generate_loans(6_000).with_columns(
        enquiries=pl.when(pl.col("y") * pl.col("term_months") == 24).then(-9).otherwise("enquiries")
    )
    signs = {"income": 1, "utilisation": 1, "bureau_score": -1, "enquiries": 1}
    fields = {n: {"direction": "increasing" if s > 0 else "decreasing"} for n, s in signs.items()}
    fields["enquiries"]["special"] = [-9]
    model = train_model(frame, fields=fields, **settings)
    for name, sign in signs.items():
        sweep = np.linspace(0, frame[name].max() * 1.2, 400)
        for row in range(5):
            pds = model.predict_pd(frame[[row] * 400].with_columns(pl.Series(name, sweep)))
            assert (sign * np.diff(pds) >= 0).all()
    if "components" not in settings:
        coded, regular = (model.predict_pd(frame[:1].with_columns(enquiries=x))[0] for x in (-9, 0))
        assert coded > 3 * regular
        assert model.metrics.auc > 0.75


def test_constrained_fit_matches_scipy():
    frame = generate_loans(1_500).select("income", "utilisation", "home", "y")
    declared = {"utilisation": {"direction": "increasing"}}
    model = train_model(frame, fields=declared, holdout=0, pairs=0, shapes="free")
    pipeline, y = model.artifact.pipeline, frame["y"].to_numpy()
    basis = np.transpose(pipeline.loadings)
    scores = np.c_[np.ones(len(y)), compute_columns(model, frame) @ basis]
    knots = sorted({x for c in pipeline.columns if "util" in c.name for x in c.factors[0].knots})
    sweep = frame[[0] * len(knots)].with_columns(utilisation=pl.Series(knots))
    increments = np.pad(np.diff(compute_columns(model, sweep) @ basis, axis=0), ((0, 0), (1, 0)))

    def compute_objective(w):
        z, ridge = scores @ w, pipeline.penalty * np.r_[0, w[1:]]
        return np.logaddexp(0, z).sum() - y @ z + ridge @ w / 2, scores.T @ (expit(z) - y) + ridge

    start, constraint = np.zeros(scores.shape[1]), LinearConstraint(increments, 0)
    best = minimize(compute_objective, start, jac=True, constraints=constraint, tol=1e-13).x
    assert (increments @ best < 1e-8).any()
    assert predict_raw_pd(model, frame) == pytest.approx(expit(scores @ best), abs=1e-6)


def test_special_codes_get_separate_effects_and_no_knots():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 12_000)
    state = rng.choice(4, len(x), p=[0.55, 0.15, 0.15, 0.15])
    columns = {"x": np.choose(state, [x, -7, 999, np.nan])}
    frame = build_frame(columns, np.choose(state, [0.2 * x - 3, 0, -3.5, -1]))
    model = train_model(frame, fields={"x": {"special": [-7, 999, -9]}})
    pds = model.predict_pd(pl.DataFrame({"x": [-7, 999, None, 5]}))
    assert logit(pds) == pytest.approx([0, -3.5, -1, -2], abs=0.3)
    assert all(0 <= knot <= 10 for knot in model.artifact.model.curves[0].knots)
    with pytest.raises(DataError, match="x is a special code not seen in training"):
        model.predict_pd({"x": -9})


@pytest.mark.system
def test_final_fit_uses_all_rows_after_sampled_search(monkeypatch):
    monkeypatch.setattr(candidate, "_MAX_SEARCH_CELLS", 0)
    monkeypatch.setattr(candidate, "_MIN_SEARCH_ROWS", 2_000)
    frame = generate_loans(20_000)
    model = train_model(frame, holdout=0, shapes="free")
    pipeline = model.artifact.pipeline
    residuals = frame["y"].to_numpy() - predict_raw_pd(model, frame)
    gradient = pipeline.loadings @ (residuals @ compute_columns(model, frame))
    assert gradient == pytest.approx(pipeline.penalty * np.array(pipeline.weights), abs=1e-3)
    assert model.predict_pd(frame).mean() == pytest.approx(frame["y"].mean(), rel=0.005)


@pytest.mark.system
def test_base_rate_corrects_sampling_by_outcome():
    population = generate_loans(60_000, default_rate=0.03)
    sample = population.filter((pl.col("y") == 1) | (pl.int_range(pl.len()) % 12 == 0))
    model = train_model(sample, base_rate=population["y"].mean())
    assert model.predict_pd(population).mean() == pytest.approx(population["y"].mean(), rel=0.06)
    assert model.metrics.mean_pd == pytest.approx(population["y"].mean(), rel=0.1)
    stored = model.artifact.reference.pd
    live = stored.count(model.predict_pd(population)) / len(population)
    assert live == pytest.approx(np.divide(stored.counts, sum(stored.counts)), abs=0.02)


def test_more_components_than_columns_are_rejected():
    with pytest.raises(SettingsError, match="components is 500, but the fields give 20 columns"):
        train_model(generate_loans(), basis="linear", components=500)


@pytest.mark.system
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_pair_is_found_with_large_weights_and_fixed_penalty():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 400))
    weights = np.round(np.exp(rng.normal(15, 1, 400)))
    frame = build_frame({"a": a, "b": b, "c": c, "w": weights}, a + 1.5 * a * b - 1)
    model = train_model(frame, weight="w", penalty=10.0)
    assert {"a", "b"} in [{x.left.field, x.right.field} for x in model.artifact.model.pairs]
    assert model.metrics.auc > 0.7
