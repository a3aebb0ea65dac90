"""Sequences stay within one episode and within the window, and their histories are what the actor saw."""

from collections import Counter

import numpy as np
import pytest

from dqn_core.replay import Field, ReplayLog, Sampler
from dqn_core.replay.sequences import SequenceSampler


def play(log, rng, rows, ending, clocks):
    """An observation is (stream, episode, time), and an action is the time plus 1."""
    for _ in range(rows):
        for stream, clock in enumerate(clocks):
            ends = rng.random() < ending
            log.add([stream, *clock], clock[1] + 1, 1.0, ends and rng.random() < 0.5, stream=stream)
            clock[1] += 1
            if ends:
                log.end_episode([stream, *clock], stream=stream)
                clock[:] = clock[0] + 1, 0


def filled(path, rng, streams, rows, ending, capacity):
    fields = {"observation": Field((3,), "int32"), "action": Field((), "int64")}
    log = ReplayLog.create(
        path, **fields, capacity=capacity, streams=streams, cache_bytes=int(rng.choice([0, 1 << 20]))
    )
    play(log, rng, rows, ending, clocks := [[0, 0] for _ in range(streams)])
    return log, clocks


@pytest.mark.parametrize("seed", range(40))
def test_no_sequence_crosses_an_episodes_end_or_the_windows_edge(tmp_path, seed):
    rng = np.random.default_rng(seed)
    streams, stack, n_step, length, burn_in = (int(rng.integers(*x)) for x in [(1, 4), (1, 4), (1, 5), (1, 9), (0, 7)])
    ending = rng.choice([0, 0.05, 0.3, 1])
    log, clocks = filled(tmp_path, rng, streams, rng.integers(6, 90), ending, int(rng.integers(20, 60)))
    sampler = Sampler(log, stack=stack, n_step=n_step)
    reader, ready = SequenceSampler(sampler, length=length, burn_in=burn_in), sampler.ready
    anchors = np.repeat(ready, length)
    steps = reader.around(anchors, np.tile(np.arange(length), len(ready)), ready)
    history, batch = reader.history(steps, ready.start), sampler.load(steps.ravel())

    assert set(steps.ravel()) == set(ready)
    assert (steps == anchors[:, None]).any(1).all()
    assert (np.ptp(steps, axis=1) < length * streams).all()
    stacks, each = history.observation["observation"], np.arange(len(steps))[:, None]
    assert (stacks[..., :2] == stacks[:, :1, :1, :2]).all()  # one stream and one episode
    times = stacks[:, :, -1, 2]
    assert (times == np.minimum(times[:, :1] + np.arange(times.shape[1]), times[:, -1:])).all()
    begins = steps[:, 0] - streams * history.positions[:, 0]
    assert (begins >= ready.start).all()
    assert ((history.positions[:, 0] == burn_in) | (times[:, 0] == 0) | (begins - streams < ready.start)).all()

    for positions, wanted in ((history.positions, batch.observation), (history.next_positions, batch.next_observation)):
        assert (stacks[each, positions].reshape(-1, stack, 3) == wanted["observation"]).all()
    assert (history.is_first == (times == 0)).all()
    assert (history.previous_action == times)[~history.is_first].all()

    play(log, rng, 8, ending, clocks)  # a round's batches may be loaded at any moment of it
    np.testing.assert_equal(vars(reader.history(steps, ready.start)), vars(history))


@pytest.mark.parametrize("ending", [0.02, 0.3])
def test_every_step_has_the_same_share_however_short_its_episode(tmp_path, ending):
    log, _ = filled(tmp_path, np.random.default_rng(0), 2, 70, ending, 101)
    reader = SequenceSampler(sampler := Sampler(log), length=8)
    ready = sampler.ready
    steps = reader.around(np.repeat(ready, 8), np.tile(np.arange(8), len(ready)), ready)
    assert Counter(steps.ravel().tolist()) == dict.fromkeys(ready, 64)


def test_a_covering_has_each_step_in_one_sequence(tmp_path):
    log, _ = filled(tmp_path, np.random.default_rng(0), 3, 70, 0.1, 300)
    steps = SequenceSampler(Sampler(log), length=8).covering(within := range(31, 200))
    assert sorted(step for sequence in steps for step in set(sequence)) == list(within)
    seen = Sampler(log).load(steps.ravel()).observation["observation"].reshape(*steps.shape, 3)
    assert (seen[..., :2] == seen[:, :1, :2]).all()
