"""Optimizers and schedules that give the same result on shards as on whole tensors."""
