"""A batched simulator of PettingZoo's multiwalker and Gymnasium's BipedalWalker. See docs/simulator.md."""
