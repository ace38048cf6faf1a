"""Predicts what a layout needs, by running the engine's own splitting code on the meta device."""
