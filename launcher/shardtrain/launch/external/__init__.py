"""Ranks that torchrun or srun started. The process that runs the command is one of them."""
