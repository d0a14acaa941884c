import numpy as np
import pytest

from pdscore.model_store import Store
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.training.data.geography import is_geographic
from pdscore.training.io.vocabulary import BUILT_IN_VOCABULARY
from pdscore.training.report.validation import validate
from tests.training.datasets import build_frame, train_model

GEOGRAPHIC_NAMES = (
    "addr_state PropertyState County city_tier REGION_RATING_CLIENT zip_code zip3 latitude "
    "provincia UF Bundesland région Województwo Регион 所在城市 都道府県 거주지역 kabupaten"
)
OTHER_NAMES = (
    "state loan_state estado real_estate statement_balance capacity years_in_city zip_match "
    "REG_CITY_NOT_WORK_CITY num_il_tl il_util allocation cep_telefonu pays_on_time 发生日数"
)


def test_geography_is_recognised_by_name():
    names = [*GEOGRAPHIC_NAMES.split(), *OTHER_NAMES.split()]
    matches = [x for x in names if is_geographic(NumberField(name=x), BUILT_IN_VOCABULARY)]
    assert matches == GEOGRAPHIC_NAMES.split()


@pytest.mark.parametrize(
    ("name", "levels", "expected"),
    [
        ("v1", "CA|NY|TX|fl|other", True),
        ("v1", "New York|Texas|North Dakota|Ohio", True),
        ("v1", "SP|RJ|MG|BA", True),
        ("state", "NSW|VIC", True),
        ("state", "active|closed", False),
        ("v1", "CA|NY", False),
        ("v1", "AA|AB|AC|A|B|C|HR", False),
        ("v1", "PA1|PA2|PA3|PA4", False),
    ],
)
def test_geography_is_recognised_by_levels(name, levels, expected):
    field = CategoryField(name=name, levels=levels.split("|"))
    assert is_geographic(field, BUILT_IN_VOCABULARY) == expected


def test_geography_is_a_caution_only_if_the_model_uses_it(tmp_path):
    def generate_table(seed):
        rng = np.random.default_rng(seed)
        score, patch = rng.normal(size=1_000), rng.choice(["a", "b"], 1_000)
        return build_frame({"score": score, "patch": patch}, score - 1, seed)

    settings = {"vocabulary": {"geography": "patch"}, "pairs": 0}
    model = train_model(generate_table(0), include="patch", **settings)
    (caution,) = (text for text in model.metrics.cautions if "geography: patch." in text)
    model.save(tmp_path)
    for data in (None, generate_table(1)):
        assert validate(Store(tmp_path).load(1), data)["verdict"]["cautions"].count(caution) == 1
    cautions = train_model(generate_table(0), max_fields=1, **settings).metrics.cautions
    assert not any("geography" in text for text in cautions)
