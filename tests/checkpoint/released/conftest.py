from run.conftest import command

__all__ = ["command"]
