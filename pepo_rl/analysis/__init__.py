"""The five analyses: numbers, and figures of them."""
