"""The stages of one step, on the driver: sample, credit, train, compare."""
