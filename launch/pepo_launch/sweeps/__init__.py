"""Expands a sweep into cells, and runs them."""
