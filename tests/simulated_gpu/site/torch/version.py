"""For programs that read torch's version.py without importing torch, as the launcher does."""

__version__ = "2.13.0+cu130"
cuda = "13.0"
