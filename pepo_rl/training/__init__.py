"""From graded groups to updates: credit, batching and the mismatch check."""
