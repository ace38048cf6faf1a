from resume.conftest import command

__all__ = ["command"]
