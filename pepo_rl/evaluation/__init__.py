"""Generates, grades and scores the evaluation sets."""
