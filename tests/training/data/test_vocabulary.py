"""Protected attributes and outcomes are recognised by name and by values, in many languages."""
# ruff: noqa: RUF001

import re

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.scoring.errors import SettingsError
from tests.training.datasets import build_frame, train_model

ROW_COUNT = 400
PROTECTED_NAMES = {
    "sex": "sexo GÊNERO Geschlecht Płeć PLEC pohlaví kön Kjoenn ПолКлиента стать CİNSİYETİ الجنس "
    "लिंग 客户性别 性別コード 고객성별 jenisKelamin gioi_tinh giớiTính เพศผู้กู้ NMSexo",
    "marital status": "estadoCivil ESTADOCIVIL état_civil Familienstand stato_civile stan_cywilny "
    "burgerlijke_staat stare_civilă Семейное_положение medeni_durum الحالة_الاجتماعية 婚姻状况 "
    "वैवाहिक_स्थिति 결혼여부 status_perkawinan tình_trạng_hôn_nhân สถานภาพสมรส",
    "age": "idade ÂgeClient età leeftijd wiek věk vârsta ålder ikä Возраст_клиента вік yaş العمر "
    "आयु 年龄 客戶年齡 年齢 연령대 usia tuổi อายุ faixa_etária edad_del_cliente",
    "nationality": "Staatsangehoerigkeit nacionalidad гражданство 国籍 الجنسية",
    "date of birth": "fecha_nacimiento Geburtsdatum 出生年份 생년월일",
    "religion": "Konfession agama 宗教",
}
UNPROTECTED_NAMES = (
    "account_age 账龄 账户年龄 车龄 Kontoalter alter_des_kontos edad_de_la_cuenta "
    "возраст_счета umur_piutang อายุงาน hesap_yaşı 发生日数 나이스점수 suku_bunga आय الدين "
    "полис cep_telefonu lead_gen Sussex antigüedad"
)
PROTECTED_LEVELS = {
    "sex": "Feminino|Masculino weiblich|männlich Ж|М 女|男 H|F K|M|U Kadın|Erkek ذكر|أنثى 남|여 "
    "Nam|Nữ ชาย|หญิง Herr|Frau 1:Hombre|2:Mujer",
    "marital status": "Casado(a)|Solteiro(a) verheiratet|ledig в_браке|холост|разведён 已婚|离异 "
    "既婚|独身 Kawin|Belum_Kawin Married-civ-spouse|Never-married",
    "race": "Branca|Parda|Preta",
    "religion": "Islam|Kristen",
}
UNPROTECTED_LEVELS = (
    "men's_clothing|women's_clothing 男装|女装 single_family|single_room S|M|L H|M|L M1|F2 "
    "white|black|red gift|car"
)
OUTCOME_NAMES = (
    "is_default principal_paid_total LP_CollectionFees target_fraud DefaultFlag bad_12m "
    "default_within_12m total_repaid PrincipalPaymentsMade LP_NetPrincipalLoss chargeoff_amount "
    "LP_ServiceFees max_dpd_after_origination "
    "inadimplente Ausfall дефолт 是否违约 貸倒フラグ 부도여부 gagal_bayar nợ_xấu"
)
APPLICATION_NAMES = (
    "previous_defaults cb_person_default_on_file bureau_default months_since_default "
    "default_last_24m chargeoff_within_12_mths collections_12_mths_ex_med fraud_score "
    "ProbabilityOfDefault target_amount bad_debt_ratio PAY_AMT1 previous.repay.l 历史违约次数 "
    "impagos_previos дефолты_бки"
)


def build_table(columns):
    rng = np.random.default_rng(0)
    score = rng.normal(size=ROW_COUNT)
    sampled = {name: rng.choice(values, ROW_COUNT) for name, values in columns.items()}
    return build_frame({"score": score, **sampled}, score - 1)


def run_init(table, directory):
    """Return the config that `pdscore init` writes for `table`."""
    data_path, config_path = directory / "loans.parquet", directory / "config.toml"
    table.write_parquet(data_path)
    arguments = ["init", str(data_path), "--target", "y", "--output", str(config_path)]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    return config_path.read_text("utf-8")


def get_exclusions(table, **settings):
    return train_model(table, pairs=0, max_fields=1, **settings).artifact.provenance.kept_out


def get_leak_check(table, **settings):
    checks = train_model(table, pairs=0, **settings).metrics.checks
    return next(check for check in checks if check.name == "leaks")


def test_protected_names_are_excluded_and_similar_names_stay():
    expected = {
        name: f"its name says {attribute}"
        for attribute, names in PROTECTED_NAMES.items()
        for name in names.split()
    }
    columns = dict.fromkeys([*expected, *UNPROTECTED_NAMES.split()], np.arange(20, 70))
    assert get_exclusions(build_table(columns)) == expected


def test_protected_values_are_excluded_under_any_name():
    columns, expected = {}, {}
    for attribute, level_sets in {**PROTECTED_LEVELS, None: UNPROTECTED_LEVELS}.items():
        for levels in level_sets.split():
            name = f"v{len(columns)}"
            columns[name] = levels.replace("_", " ").split("|")
            if attribute:
                expected[name] = f"its values say {attribute}"
    assert get_exclusions(build_table(columns)) == expected


def test_columns_that_reveal_duration_are_excluded_and_similar_columns_stay():
    revealing = (
        "months_observed MonthsOnBook MOB loan_age days_to_default survival_time end_date "
        "loan_close_year closed_on Beobachtungsdauer meses_en_cartera дата_закрытия 观察月数"
    )
    innocent = (
        "term loan_duration months_employed mths_since_last_delinq employment_duration time "
        "customer_months_on_book previous_loan_end_year mob_verified months_on_book_at_application"
    )
    columns = dict.fromkeys(f"{revealing} {innocent}".split(), np.arange(1, 49))
    table = build_table(
        columns | {"loan_duration": (4, 6, 9, 12, 18, 24), "duration": range(1, 49)}
    )
    expected = dict.fromkeys([*revealing.split(), "duration"], "reveals how long the loan lasted")
    assert get_exclusions(table) == expected


def test_init_suspects_outcome_names_but_not_history(tmp_path):
    columns = dict.fromkeys(f"{OUTCOME_NAMES} {APPLICATION_NAMES}".split(), (0, 1))
    config = run_init(build_table(columns), tmp_path)
    assert set(re.findall(r'"(.+)",  # suspected leak', config)) == set(OUTCOME_NAMES.split())


def test_outcome_name_fails_leak_check():
    table = build_table({"flip": (0, 0, 0, 1)})
    check = get_leak_check(table.with_columns(is_default=pl.col("y") ^ pl.col("flip")))
    assert not check.passed
    assert "is_default (named like" in check.detail


def test_config_extends_vocabulary(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        '[vocabulary]\nsex = ["jinsia"]\nmale_values = ["mume"]\nfemale_values = ["mke"]\n'
        'outcome = ["workout count"]\n'
    )
    table = build_table({"JinsiaYaMteja": (1, 2), "v": ("Mume", "Mke"), "flip": (0, 0, 0, 1)})
    table = table.with_columns(workout_count=pl.col("y") ^ pl.col("flip"))
    assert get_exclusions(table) == {}
    assert get_exclusions(table, config=config).keys() == {"JinsiaYaMteja", "v"}
    assert get_leak_check(table).passed
    assert not get_leak_check(table, config=config).passed


@pytest.mark.parametrize(
    ("vocabulary", "message"),
    [({"gender": ["x"]}, "gender is not a term list"), ({"sex": ["*"]}, "needs letters")],
)
def test_invalid_vocabulary_is_rejected(vocabulary, message):
    with pytest.raises(SettingsError, match=message):
        train_model(build_table({}), vocabulary=vocabulary)


def test_init_reports_auc_of_weak_monotone_field(tmp_path):
    income = np.random.default_rng(0).normal(size=30_000)
    table = build_frame({"income": income}, -2 - 0.15 * income)
    ranks = table["income"].rank(descending=True).filter(table["y"] == 1)
    expected = (ranks.mean() - (len(ranks) + 1) / 2) / (len(table) - len(ranks))
    (reported,) = re.findall(r"AUC (\S+) by itself", run_init(table, tmp_path))
    assert float(reported) == pytest.approx(expected, abs=0.01)
