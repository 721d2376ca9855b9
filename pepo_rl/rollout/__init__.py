"""From prompts to graded groups: sampling, turns, tools and environments."""
