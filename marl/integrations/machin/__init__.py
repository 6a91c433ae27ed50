"""`--backend machin`: Machin's own DDPG, TD3 or PPO makes the updates, with the whole team as its one actor."""
