from types import SimpleNamespace

import numpy as np

from marl.rollout.listener import FIRST_GUESS, NOT_HEARD, Listener


def episodes_heard(episodes, room_for):
    """[episode] bool, of a run that begins them one at a time."""
    spec = SimpleNamespace(agents=["a"], observation_layout=SimpleNamespace(nbytes=4))
    listener = Listener(SimpleNamespace(spec=spec), copies=1, room=room_for * FIRST_GUESS, has_progress=True)
    heard = []
    for episode in range(episodes):
        listener.follow(episode / episodes)
        listener.begin(np.array([0]))
        heard.append(listener.tickets[0] != NOT_HEARD)
    return np.array(heard)


def test_a_run_that_is_short_of_room_listens_in_about_twenty_even_spells():
    heard = episodes_heard(20_000, room_for=400)
    starts = np.flatnonzero(heard[1:] & ~heard[:-1])
    gaps = np.diff(starts)
    assert 18 <= len(starts) <= 20
    assert gaps.max() < 1.1 * gaps.min()
    assert 400 <= heard.sum() <= 441  # its room, and the tenth that it starts with


def test_a_run_with_room_to_spare_hears_every_episode():
    assert episodes_heard(300, room_for=400).all()
