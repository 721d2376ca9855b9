"""Rollout engines: plain classes behind one protocol."""
