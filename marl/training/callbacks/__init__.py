"""What watches a run: logs, checkpoints, GIFs, the report, early stopping and curricula."""
