"""The run folder: metrics, checkpoints and GIFs."""
