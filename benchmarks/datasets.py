"""The public data sets, read without pdscore's reader so that every model gets the same cells."""

from pathlib import Path

import polars as pl

from benchmarks.fit_once import GROUP, TARGET

# File, target column, the label of a default, and the columns that are left out.
PUBLIC = {
    "taiwan": ("taiwan.csv", "default.payment.next.month", 1, ["ID"]),
    "german": ("german.csv", "credit_risk", 2, []),
    "hmeq": ("hmeq.csv", "BAD", 1, []),
    "polish": ("polish.csv", "class", 1, []),
    "lendingclub": ("lendingclub.csv", "loan_status", "Charged Off", ["zip_code"]),
}


def load_public_dataset(directory: Path, name: str) -> pl.DataFrame:
    file, target, bad, excluded = PUBLIC[name]
    frame = pl.read_csv(directory / file, infer_schema_length=None, null_values=["?", "", "n/a"])
    if "revol_util" in frame.columns:
        frame = frame.with_columns(pl.col("revol_util").str.strip_suffix("%").cast(pl.Float64))
    labels = (frame[target] == bad).cast(pl.Int8).alias(TARGET)
    return frame.drop(target, *excluded).with_columns(labels)


def load_bondora_wide(directory: Path) -> pl.DataFrame:
    return pl.read_parquet(directory / "bondora_wide.parquet").rename({"default": TARGET})


def load_mortgage_panel(directory: Path) -> pl.DataFrame:
    """Load one row per loan and period, without time columns or post-outcome columns."""
    frame = pl.read_csv(directory / "mortgage_panel.csv.gz", infer_schema_length=None)
    times = [f"{name}_time" for name in ("orig", "first", "mat", "res", "payoff", "status", "lgd")]
    return frame.drop("time", "recovery_res", *times).rename({"id": GROUP, "default_time": TARGET})
