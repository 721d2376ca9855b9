name: entropy_bonus
