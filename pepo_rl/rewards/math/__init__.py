"""The math reward."""
