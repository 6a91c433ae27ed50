"""Memory over a DDPG run on the walkers, with a small replay and many GIFs: python experiments/memory.py"""

import tempfile

import psutil

import marl

GIFS, REPLAY = 120, 10_000


class Gauge(marl.Callback):
    shown = 0

    def on_update_end(self, training, metrics):
        gifs = len(list(training.path.glob("gifs/*")))
        if training.steps > REPLAY and gifs >= self.shown + GIFS // 8:
            self.shown = gifs
            print(f"{training.steps:>8,} steps, {gifs:>3} GIFs: {psutil.Process().memory_info().rss / 2**20:.0f} MB")
        if gifs >= GIFS:
            training.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        settings = {"replay_size": REPLAY, "update_every": 256, "update_ratio": 0.02, "copies": 32, "rounds": 1}
        settings |= {"steps": 10**7, "eval_every": 20_000, "eval_episodes": 2, "checkpoint_seconds": 10, "gif_every": 6}
        marl.train("marl/multiwalker-v0", **settings, out=out, quiet=True, callbacks=[Gauge()])
