"""Every mutated file gives a result or a clear error. The readers run in a subprocess, in case one crashes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROUND_COUNT = 160


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_mutated_files_give_a_result_or_a_clear_error(tmp_path):
    python_path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "fuzz.campaign", "0", str(ROUND_COUNT)]
    process = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": python_path}, capture_output=True, text=True
    )
    assert process.returncode == 0, f"See the files `case` and `input` in {tmp_path}.\n{process.stderr[-3000:]}"
    outcomes = json.loads(process.stdout)
    assert len(outcomes) == 5
    for reader, seeds in outcomes.items():
        assert min(len(seeds.pop("result")), len(seeds.pop("rejection"))) >= ROUND_COUNT // 20, reader
        assert seeds == {}, reader
