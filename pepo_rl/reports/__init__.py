"""Compares runs, from what their folders hold."""
