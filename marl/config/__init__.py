"""A run's settings: what they are, how they are checked and how they are saved."""
