"""The measures and figures of `pepo analyze` and `pepo replay`."""
