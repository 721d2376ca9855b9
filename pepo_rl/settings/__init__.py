"""Checks the settings in `pepo_rl/config.py`, and compares those of two runs."""
