"""With this folder on PYTHONPATH, `import torch` gives the real torch with simulated GPUs installed."""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_site = Path(__file__).resolve().parent.parent
_spec = PathFinder.find_spec("torch", [entry for entry in sys.path if Path(entry).resolve() != _site])
sys.modules["torch"] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["torch"])
_spec.origin = __file__  # A later `find_spec` must still lead to this folder's version.py.
importlib.import_module("simulated_gpu.simulator").install()
