"""Pools of engines and learners, on Ray or inline."""
