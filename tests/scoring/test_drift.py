import numpy as np
import pytest
from scipy.stats import chi2, chi2_contingency

from pdscore.scoring.fields import NumberField
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.reference import describe_population
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.stats.drift import compare_with_training
from tests.models import build_small_model

SCORER = Scorer(build_small_model())


def generate_applicants(count, random):
    employed = np.where(random.random(count) < 0.1, np.nan, random.integers(0, 120, count))
    late = random.choice([-9, -7, 0, 0, 0, 1, 2, 5], count)
    income, home = random.uniform(1e4, 1.5e5, count), random.integers(0, 3, count)
    return np.array([income, home, employed, late, random.integers(0, 4, count)])


def build_reference(coded, weights=None, groups=None):
    return describe_population(SCORER.model.fields, coded, SCORER.score(coded).pd, weights, groups)


def test_skewed_flag_has_two_bins():
    flags = (np.arange(1000) >= 50).astype(float)
    histogram = describe_population([NumberField(name="flag")], flags[None], flags).fields["flag"]
    assert sorted(filter(None, histogram.counts)) == [50, 950]


def test_integer_weights_equal_repeated_rows():
    random = np.random.default_rng(0)
    coded, weights = (
        generate_applicants(3000, random),
        random.choice([1, 2, 400], 3000, p=[0.5, 0.495, 0.005]),
    )
    weighted, repeated = (
        build_reference(coded, weights * 1.0),
        build_reference(coded.repeat(weights, 1)),
    )
    for name, histogram in weighted.fields.items():
        assert histogram.edges == pytest.approx(repeated.fields[name].edges, rel=0.01)
        assert histogram.fractions == pytest.approx(repeated.fields[name].fractions, abs=1e-3)


def test_unweighted_p_value_matches_scipy():
    random = np.random.default_rng(1)
    training, current = generate_applicants(5000, random), generate_applicants(700, random)
    home = compare_with_training(SCORER, build_reference(training), current)[2]
    counts = [np.bincount(sample[1].astype(int)) for sample in (training, current)]
    expected = chi2_contingency(counts, lambda_="log-likelihood").pvalue
    assert home.p_value == pytest.approx(expected, rel=0.02)
    assert home.noise_floor == pytest.approx(chi2.isf(0.05, 2) * (1 / 5000 + 1 / 700))


def draw_sample(design, random):
    """Return rows, weights and groups sampled from `generate_applicants` under `design`."""
    if design == "groups":
        groups = np.arange(300).repeat(random.integers(1, 16, 300))
        return generate_applicants(300, random)[:, groups], None, groups
    coded = generate_applicants(6000, random)
    defaults = random.random(6000) < SCORER.score(coded).pd
    weights = np.where(defaults == (design == "defaults weighted"), 10.0, 1.0)
    is_sampled = random.random(6000) < 1 / weights
    return coded[:, is_sampled], weights[is_sampled], None


@pytest.mark.parametrize("design", ["groups", "goods weighted", "defaults weighted"])
def test_noise_floor_has_nominal_rate_and_shift_is_detected(design):
    random, exceedances, detections = np.random.default_rng(2), [], []
    for _ in range(40):
        reference, (coded, *design_arrays) = (
            build_reference(*draw_sample(design, random)),
            draw_sample(design, random),
        )
        shifts = compare_with_training(SCORER, reference, coded, *design_arrays)
        exceedances += [shift.psi > shift.noise_floor for shift in shifts]
        coded[0] *= 2
        detections.append(
            compare_with_training(SCORER, reference, coded, *design_arrays)[1].shifted
        )
    assert 0.015 < np.mean(exceedances) < 0.09
    assert np.mean(detections) > 0.9


def test_shift_reports_direction_and_pd_change():
    random = np.random.default_rng(3)
    training = generate_applicants(20_000, random)
    # A trained model's contributions average zero over its training rows.
    means = SCORER.score(training, explain=True).contributions.mean(axis=1)
    curves = list(SCORER.model.curves)
    curves[2] = curves[2].model_copy(
        update={"values": tuple(curves[2].values - means[2]), "missing": 0.5 - means[2]}
    )
    scorer = Scorer(build_small_model(curves=tuple(curves)))
    current = training.copy()
    current[2] /= 4
    current[1, :10_000] = 2
    shifts = {s.field: s for s in compare_with_training(scorer, build_reference(training), current)}
    assert (shifts["home"].values, shifts["home"].share) == ("rent", np.mean(current[1] == 2))
    assert shifts["months_employed"].describe().startswith("months_employed is lower than at")
    counterfactual = current.copy()
    counterfactual[2] = training[2]
    expected = scorer.score(current).pd.mean() - scorer.score(counterfactual).pd.mean()
    assert shifts["months_employed"].pd_change == pytest.approx(expected, rel=0.15)
    assert not shifts["income"].shifted


def test_transformed_histogram_counts_point_masses():
    random = np.random.default_rng(4)
    log_odds = np.where(random.random(5000) < 0.4, -3.0, random.normal(-3, 1, 5000).round(1))
    histogram = describe_population([], np.empty((0, 5000)), sigmoid(log_odds)).pd
    mapped = histogram.transform(lambda pd: sigmoid(0.7 + 0.8 * logit(pd)))
    assert histogram.states
    assert mapped.count(sigmoid(0.7 + 0.8 * log_odds)).tolist() == list(mapped.counts)
