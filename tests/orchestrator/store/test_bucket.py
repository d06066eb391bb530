"""Buckets. Whatever makes a cloud client is in `bucket_cases.py`, which runs in a network of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.s3_server import isolated, why_unavailable
from orchestrator.store.parts import layouts, part_name


def test_on_a_real_s3_server(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    cases = str(Path(__file__).with_name("bucket_cases.py"))
    command = isolated(sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'cases'}", cases)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout


@pytest.mark.parametrize("file", ["r.parquet", "r.log", "r.jsonl"])
@given(firsts=st.sets(st.integers(1, 9)), deleted=st.sets(st.integers(1, 9)), whole=st.booleans())
def test_each_part_is_read_once_whatever_compactions_have_left(file, firsts, deleted, whole):
    holds = {part_name(file, n, first=True): list(range(1, n + 1)) for n in firsts}
    holds |= {file: list(range(1, 10))} if whole else {}
    covered = {n for numbers in holds.values() for n in numbers}
    holds |= {part_name(file, n): [n] for n in range(1, 10) if n not in deleted & covered}
    (layout,) = layouts(holds).values()
    assert [n for name in layout.parts for n in holds[name]] == list(range(1, 10))
    assert sorted(layout.parts + layout.covered) == sorted(holds)
    assert all(name < layout.parts[0] for name in layout.covered)  # a listing meets the cover later


def test_parts_beyond_a_gap_are_read_but_left_to_their_writer():
    layout = layouts(part_name("r.log", n) for n in (1, 2, 4))["r.log"]
    assert (len(layout.parts), layout.joinable, layout.last) == (3, 2, 2)
