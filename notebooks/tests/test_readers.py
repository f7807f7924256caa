"""polars, pandas and DuckDB each have their own Parquet decoder. All must read the same rows."""

import re
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ptprof_tables import Tables

MANUAL = (Path(__file__).parents[2] / "docs/tables.md").read_text()
TABLES = re.findall(r"^### `(\w+)`", MANUAL, re.MULTILINE)


@pytest.mark.parametrize("name", TABLES)
def test_readers_agree(name: str, folder: Path) -> None:
    path = folder / name if (folder / name).is_dir() else folder / f"{name}.parquet"
    by_polars = Tables(folder)[name].collect()
    by_pandas = pl.from_pandas(pd.read_parquet(path, dtype_backend="pyarrow"))
    by_duckdb = duckdb.read_parquet(f"{path}/*" if path.is_dir() else str(path)).pl()
    assert_frame_equal(by_pandas, by_polars)
    assert_frame_equal(by_duckdb, by_polars)


@pytest.mark.parametrize("query", re.findall(r"```sql\n(.*?)```", MANUAL, re.DOTALL))
def test_queries_in_the_manual_give_rows(
    query: str, folder: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(folder)
    assert duckdb.connect().sql(query).fetchall()


def test_python_in_the_manual_runs(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(folder.parent)
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
