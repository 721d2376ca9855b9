"""Scores on held-out problems, and tables of them."""
