"""Hydra groups and recipes."""
