"""Records a test program with the real `ptprof`, once for all tests."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PTPROF = Path(os.environ.get("PTPROF", ROOT / "target/debug/ptprof")).absolute()


def record(folder: Path, *arguments: str) -> Path:
    """Returns the tables of a run of `rare_slow_call`."""
    source = ROOT / "testdata/programs/rare_slow_call.c"
    commands: list[list[str | Path]] = [
        ["cc", "-O1", "-g", "-o", "program", source],
        [PTPROF, "record", "./program", *arguments],
        [PTPROF, "report", "--parquet", "--strict"],
    ]
    for command in commands:
        subprocess.run(command, cwd=folder, check=True, timeout=120)
    return folder / "ptprof.tables"


@pytest.fixture(scope="session")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """100,000 calls, of which one in 1,000 is slow. That fills more than one row group."""
    return record(tmp_path_factory.mktemp("usual"), "100000", "1000")


@pytest.fixture(scope="session")
def slower_folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The same calls, of which one in 100 is slow."""
    return record(tmp_path_factory.mktemp("slower"), "100000", "100")
