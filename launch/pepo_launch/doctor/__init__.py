"""The checks of `pepo doctor`."""
