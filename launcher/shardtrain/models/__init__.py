"""Plain modules, each with its Plan."""
