"""Runs programs that a model wrote. Only this folder of the package is visible inside."""
