"""Weights from the learners to every engine: in buckets, over one of three transports, checksummed."""
