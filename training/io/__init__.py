"""Read tables from files or frames, and encode them for the scorer."""
