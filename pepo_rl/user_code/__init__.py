"""Loads and fingerprints the user's own functions."""
