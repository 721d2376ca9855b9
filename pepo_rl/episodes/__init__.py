"""Episodes of several turns, with tools and environments."""
