"""Convert SAS, Stata and SPSS numbers to dates, by their columns' display formats."""

import re
from datetime import datetime, timedelta

import polars as pl

_SAS_STATA_EPOCH = datetime(1960, 1, 1)
_SPSS_EPOCH = datetime(1582, 10, 14)
_SECONDS_PER_DAY = 86_400

_ISO = "(B|E|IS|ND)8601"
_SAS_DATETIME = (
    rf"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)|NLDATM\w*"
    rf"|{_ISO}(DN|DT|DX|DZ|LX)|[A-Z]{{3}}DFDT"
)
_SAS_DATE = (
    r"DATE|DAY|DOWNAME|JULDAY|JULIAN|PDJUL[GI]|MONNAME|MONTH|MONYY|QTRR?|YEAR|YYMON"
    r"|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPSZ]?|(WEEK|WORD)DAT[EX]|WEEKDAY|(YY)?WEEK[UVW]"
    rf"|{_ISO}DA|NLDATE\w*|[A-Z]{{3}}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
    r"|H(EB)?DATE|MINGUO|J?NENGOW?|JDATE(YM[DW]*|MD\w*|MON\w*|QRW|QTR|SE\w*|WK)"
)
_SAS_TIME = rf"TIME|TIMEAMPM|TOD|HHMM|{_ISO}(TM|TX|TZ|LZ)"
_SPSS_DATE = "[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS"
_SPSS_TIME = "D?TIME"
_STATA_MONTHS_PER_PERIOD = {"m": 1, "q": 3, "h": 6}


def convert_dates(values: pl.Series, display_format: str, suffix: str) -> pl.Series | None:
    """Return `values` as dates, datetimes or times, or None if `display_format` is not temporal.

    `suffix` is the file's, in lower case, and selects the epoch and the set of formats.
    """
    if suffix == ".dta":
        return _convert_stata_dates(values, display_format)
    name = display_format.upper().rstrip("0123456789.")
    if re.fullmatch(_SPSS_TIME if suffix == ".sav" else _SAS_TIME, name):
        return (values % _SECONDS_PER_DAY * 1e9).cast(pl.Int64, strict=False).cast(pl.Time)
    if suffix == ".sav":
        if not re.fullmatch(_SPSS_DATE, name):
            return None
        datetimes = _add_seconds(_SPSS_EPOCH, values)
        return datetimes if name in ("DATETIME", "YMDHMS") else datetimes.dt.date()
    if re.fullmatch(_SAS_DATETIME, name):
        return _add_seconds(_SAS_STATA_EPOCH, values)
    if re.fullmatch(_SAS_DATE, name):
        return _add_seconds(_SAS_STATA_EPOCH, values * _SECONDS_PER_DAY).dt.date()
    return None


def _convert_stata_dates(values: pl.Series, display_format: str) -> pl.Series | None:
    """Business calendars (`%tb`) and generic periods (`%tg`) have no epoch, and stay numbers."""
    match = re.match(r"%-?(?:t([cCdwmqhy])|d)", display_format)
    if not match:
        return None
    unit = match[1] or "d"
    if unit in "cC":  # %tC also counts leap seconds, which are under a minute in total.
        return _add_seconds(_SAS_STATA_EPOCH, values / 1_000)
    if unit == "d":
        return _add_seconds(_SAS_STATA_EPOCH, values * _SECONDS_PER_DAY).dt.date()
    day_offset = values * 0
    if unit == "w":  # Every Stata year has 52 weeks, and the first starts on 1 January.
        months, day_offset = values // 52 * 12, values % 52 * 7
    elif unit == "y":
        months = (values - _SAS_STATA_EPOCH.year) * 12
    else:
        months = values.floor() * _STATA_MONTHS_PER_PERIOD[unit]
    year = (_SAS_STATA_EPOCH.year + months // 12).clip(1, 9999)
    start = pl.date(pl.lit(year), pl.lit(months % 12 + 1), 1)
    dates = start + pl.duration(days=pl.lit(day_offset.cast(pl.Int64)))
    return pl.select(dates.alias(values.name)).to_series()


def _add_seconds(epoch: datetime, seconds: pl.Series) -> pl.Series:
    """Clip to the years 1 to 9999, so that an extreme value stays printable in an error."""
    limits = ((limit - epoch) // timedelta(seconds=1) for limit in (datetime.min, datetime.max))
    unix_seconds = seconds.clip(*limits) + (epoch - datetime(1970, 1, 1)).total_seconds()
    return (unix_seconds * 1e6).round().cast(pl.Int64, strict=False).cast(pl.Datetime("us"))
