"""The built-in environments: games with known answers, the junction, the hunt and the walkers."""
