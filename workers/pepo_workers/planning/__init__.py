"""Estimates time and memory, and places the workers on the devices."""
