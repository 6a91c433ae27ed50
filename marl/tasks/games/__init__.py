"""Small games whose best score is known."""
