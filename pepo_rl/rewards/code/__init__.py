"""The code reward."""
