"""What is done with a saved run: eval, watch, analyse and tournament."""
