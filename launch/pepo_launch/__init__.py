"""How a job starts: the `pepo` command, Hydra composition and sweeps."""
