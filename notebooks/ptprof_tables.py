"""Opens the tables that `ptprof report --parquet` wrote, and draws the notebooks' bar charts."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import matplotlib.pyplot as plt
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

# `flow` and `calls` may be far larger than memory.
pl.Config.set_engine_affinity("streaming")
pl.Config(fmt_str_lengths=70, tbl_rows=30, tbl_hide_dataframe_shape=True)
plt.rcParams["figure.constrained_layout.use"] = True


class Tables:
    """A folder of tables. `tables["flow"]` is a lazy scan: it reads only what a query needs."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        if not (self.folder / "recording.parquet").exists():
            raise FileNotFoundError(f"{self.folder} lacks tables; run `ptprof report --parquet`")
        if reason := self["recording"].collect().item(0, "incomplete_reason"):
            warnings.warn(f"the trace is incomplete: {reason}", stacklevel=2)

    def __getitem__(self, name: str) -> pl.LazyFrame:
        if (self.folder / name).is_dir():
            return pl.scan_parquet(sorted((self.folder / name).glob("*.parquet")), glob=False)
        return pl.scan_parquet(self.folder / f"{name}.parquet", glob=False)

    def function(self, name: str | None, otherwise_most: pl.Expr) -> tuple[int, str]:
        """The id and name of the function `name`, or without one, of the best by that measure.

        Part of a name is enough.
        """
        functions = self["functions"].filter(pl.col("name").str.contains(name or "", literal=True))
        is_exact = pl.col("name") == (name or "")
        found = functions.sort(is_exact, otherwise_most, descending=True).head(1).collect()
        if found.is_empty():
            raise LookupError(f"no function named {name} ran")
        return found.item(0, "function_id"), found.item(0, "name")


def shorten(name: str, width: int = 50) -> str:
    """Makes a name fit for a plot. It keeps both ends, since a location ends in its offset."""
    short = name if len(name) <= width else f"{name[: width - 13]}…{name[-12:]}"
    return short.replace("$", r"\$")  # Or matplotlib would take it for a formula.


def bars(labels: Iterable[str], values: Iterable[float], title: str, unit: str) -> Axes:
    """A horizontal bar for each label, from the top down. Negative bars have another colour."""
    names, lengths = [shorten(label) for label in labels], list(values)
    _, axes = plt.subplots(figsize=(9, 1.3 + 0.3 * len(names)))
    colours = ["tab:green" if length < 0 else "tab:blue" for length in lengths]
    drawn = axes.barh(range(len(names)), lengths, color=colours)
    axes.bar_label(drawn, fmt="{:,.0f}", padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.set(title=title, xlabel=unit)
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.use_sticky_edges = min(lengths, default=0) >= 0
    axes.margins(x=0.22)
    axes.invert_yaxis()
    return axes
