"""Executes each notebook, and checks that it finds what the test program is known to do."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1]

# For each notebook, the plots that it draws, and a last cell that checks its variables.
EXPECTED = {
    "hot_blocks.ipynb": (
        3,
        """
assert block["location"].startswith("handle+")
assert exits["count"].sum() == over_time["runs"].sum() == block["executions"]
assert exits["kind"][0] == "conditional"
""",
    ),
    "control_flow_graph.ipynb": (
        1,
        """
assert (name, nodes["executions"][0]) == ("handle", 100_000)
assert graph.filter(kind="over a call")["count"].to_list() == [100]
for node, executions in nodes[1:].select("basic_block_id", "executions").iter_rows():
    assert graph.filter(to_id=node)["count"].sum() == executions
""",
    ),
    "slow_calls.ipynb": (
        2,
        """
assert (name, costs["calls"].sum()) == ("handle", 100_000)
assert extra["name"][0] == "rebuild" and extra["extra"].sum() == highest - median
assert 18 in parted["line"], "the test of `request % period`"
""",
    ),
    "compare_runs.ipynb": (
        1,
        """
assert functions.select("key", "calls", "calls_new").row(0) == ("rebuild", 100, 1000)
assert functions["change"].sum() == after - before
assert branches.select("key", "place").row(0) == ("handle", "rare_slow_call.c:18")
""",
    ),
}


@pytest.mark.parametrize("name", sorted(path.name for path in NOTEBOOKS.glob("*.ipynb")))
def test_notebook_finds_the_answer(
    name: str, folder: Path, slower_folder: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delenv("PTPROF_FUNCTION", raising=False)
    monkeypatch.setenv("PTPROF_TABLES", str(folder))
    monkeypatch.setenv("PTPROF_OLD_TABLES", str(folder))
    monkeypatch.setenv("PTPROF_NEW_TABLES", str(slower_folder))
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit no outputs"

    plots, checks = EXPECTED[name]
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    NotebookClient(notebook, timeout=120).execute(cwd=NOTEBOOKS)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == plots
    assert [output for output in outputs if output.get("name") == "stderr"] == []
