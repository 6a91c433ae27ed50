"""`marl browse`: a page on which to find a run's episodes, and to watch them step by step."""
