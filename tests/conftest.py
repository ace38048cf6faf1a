import gc
import os
from pathlib import Path

# One cache for all tests and their child processes, apart from the user's own.
os.environ["SHARDTRAIN_CACHE"] = str(Path(__file__).parent.parent / ".test_cache")
os.environ["HF_HUB_OFFLINE"] = "1"
# Test workers and their ranks already fill the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Hundreds of child processes would each compile the package again. Some containers set this.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    """Every full collection of garbage would otherwise walk all of torch and transformers."""
    gc.freeze()
