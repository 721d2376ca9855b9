"""Processes, signals, threads and the terminal."""
