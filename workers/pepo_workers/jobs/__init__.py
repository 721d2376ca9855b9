"""Whole jobs: training, evaluation, analysis and export."""
