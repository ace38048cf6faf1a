"""A run's folder, its saved config, and the request that its ranks get."""
