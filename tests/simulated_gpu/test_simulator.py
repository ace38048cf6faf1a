"""The simulator's own tests are in rules/. It changes torch for good, so they get a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.simulated_gpu
def test_rules(environment):
    files = sorted(Path(__file__).with_name("rules").glob("check_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
