"""`marl sweep`: many runs, over seeds and a grid or by a search, side by side."""
