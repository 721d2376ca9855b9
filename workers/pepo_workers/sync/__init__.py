"""Weights from the first learner to every engine: in buckets, over one of two transports, checksummed."""
