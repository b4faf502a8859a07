"""Real signals, at random moments, never leave a change half made."""

import contextlib
import ctypes
import faulthandler
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

import rllib_mabuffers
from rllib_mabuffers import Game, load

from ..batches.helpers import multi, steps
from ..episodes.helpers import team
from ..storage.test_frames import stacks

INTERRUPTS = 200


def add_batch(buffer, n):
    obs = stacks(3, shape=(2, 2, 1), seed=n)
    a = steps(
        range(2), n // 2, n % 2 * 2, end=n % 2, weights=[2, n], infos=np.array([{"n": n}] * 2)
    )
    a.update(obs=obs[:2], new_obs=obs[1:])
    buffer.add(multi(a=a, **{f"b{n // 9 % 3}": steps(obs[:1], n // 2, agent=1, end=True)}))


def add_steps(buffer, n):
    buffer.add(steps([n, n], rewards=[n, n], weights=[n, 2]))


def add_episode(buffer, n):
    episode = team([2, 1], {0: "main", 1: f"past {n // 9 % 3}"}, base=n)
    episode.id_ = str(n)
    buffer.add(episode)


def update_both(buffer, n):
    if not len(buffer):
        add_batch(buffer, 1)
    buffer.update_priorities({policy: ([0], [n]) for policy in ("a", "b0")})


def add_game(buffer, n):
    moves = 1 + n % 3
    rewards, policies = np.full(moves, n), np.ones((moves, 1))
    buffer.save_game(Game(np.full(moves + 1, n), [0] * moves, rewards, rewards, policies))


def add_sample(buffer, n):
    buffer.add_sample([n], [n], n, [n], False)


def add_team_step(buffer, n):
    obs, ends = np.full((2, 2), n), [[n % 3 == 0] * 2, [n % 2 == 0, n % 5 == 0]]
    buffer.add(obs, obs, 0 * obs, obs + 1, ends, [0, 0], state=obs, new_state=obs + 1)


def kind(name, change, *args, **options):
    return lambda: getattr(rllib_mabuffers, name)(*(args or [13]), seed=0, **options), change


BATCHES, EPISODES = "MultiAgentPrioritizedReplayBuffer", "PrioritizedEpisodeReplayBuffer"
KINDS = {
    "uniform": kind("MultiAgentReplayBuffer", add_steps),
    "prioritized frames": kind(BATCHES, add_batch, frame_stack=4),
    "lockstep": kind(BATCHES, add_batch, replay_mode="lockstep"),
    "whole episodes": kind(BATCHES, add_batch, storage_unit="episodes"),
    "mix-in": kind("MultiAgentMixInReplayBuffer", add_steps),
    "updates": kind(BATCHES, update_both),
    "episodes": kind("EpisodeReplayBuffer", add_episode),
    "synchronized": kind(EPISODES, add_episode, replay_mode="synchronized"),
    "games": kind("GameReplay", add_game, 5, 2, 2, 0.9, alpha=1),
    "steps": kind(
        "StepReplay", add_team_step, num_envs=2, autoreset=None, agents=["a", "b"], alpha=1
    ),
    "paths": kind("PathReplayBuffer", add_sample),
    "ensemble": kind("EnsembleReplayBuffer", add_sample, num_ensemble=3),
}


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def until_interrupted():
    """Gives an iterator that runs until a `KeyboardInterrupt` ends the block.

    Python drops an exception that is raised in a finalizer. Such an interrupt has still arrived.
    """
    dropped, deadline = [], time.monotonic() + 60

    def goes_on():
        assert time.monotonic() < deadline, "the interrupt never arrived"
        return KeyboardInterrupt not in dropped

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(sys, "unraisablehook", lambda event: dropped.append(event.exc_type))
        yield iter(goes_on, False)


@pytest.mark.parametrize("name", KINDS)
def test_every_snapshot_is_whole_after_an_interrupt_and_from_a_handler(name, tmp_path):
    """A timer's handler saves, and raises as Ctrl-C does. An undisturbed twin is the truth."""
    (new, change), rng = KINDS[name], random.Random(0)
    buffer, twin, path, done = new(), new(), tmp_path / "buffer", 2
    for each in (buffer, twin):
        change(each, 1), change(each, 2)

    def save_and_interrupt(*_):
        buffer.save(path)
        raise KeyboardInterrupt

    with handling(signal.SIGALRM, save_and_interrupt):
        for _ in range(INTERRUPTS):
            first = done
            with until_interrupted() as turns:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                for _ in turns:
                    change(buffer, done + 1)
                    done += 1
            for n in range(first, done):
                change(twin, n + 1)
            state = buffer.get_state()
            if state != twin.get_state():  # The change that was interrupted has been made.
                change(twin, done := done + 1)
            assert load(path).get_state() == state == twin.get_state()


def test_ctrl_c_arrives_when_another_thread_takes_the_signal():
    (new, change), rng = KINDS["synchronized"], random.Random(0)
    buffer, twin = new(), new()

    def press(delay):
        time.sleep(delay)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    change(buffer, 0)
    with handling(signal.SIGINT, signal.default_int_handler):
        for _ in range(30):
            thread = threading.Thread(target=press, args=[rng.uniform(0, 1e-3)])
            with until_interrupted() as turns:
                thread.start()
                for _ in turns:
                    change(buffer, buffer.get_added_timesteps() // 2)
    for n in range(buffer.get_added_timesteps() // 2):
        change(twin, n)
    assert buffer.get_state() == twin.get_state()


def test_a_handler_that_saves_waits_for_a_save_that_is_under_way(tmp_path):
    def signalling_dump():
        if not sizes:
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGUSR1)
        sizes.append(buffer.num_steps_can_sample())
        return dump()

    def finish(*_):
        add_sample(buffer, 1)
        buffer.save(tmp_path / "buffer")
        raise SystemExit

    buffer, sizes, others = rllib_mabuffers.PathReplayBuffer(9), [], []
    dump, buffer._backend.dump = buffer._backend.dump, signalling_dump
    with (
        handling(signal.SIGTERM, finish),
        handling(signal.SIGUSR1, lambda *_: others.append(1)),
        pytest.raises(SystemExit),
    ):
        buffer.save(tmp_path / "buffer")
    assert (sizes, others, load(tmp_path / "buffer").num_steps_can_sample()) == ([0, 1], [1], 1)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_native_handler_stays_during_and_after_a_change(number, tmp_path):
    def dumps():
        return (tmp_path / "stacks").read_text().count("most recent call first")

    buffer, handled = rllib_mabuffers.PathReplayBuffer(9), []
    with handling(number, lambda *_: handled.append(1)), open(tmp_path / "stacks", "w") as file:
        add_sample(buffer, 0)  # The native handler comes after the guard has seen the Python one.
        faulthandler.register(number, file, all_threads=False, chain=True)
        try:
            add_sample(buffer, 1)
            signal.raise_signal(number)
            assert (dumps(), len(handled)) == (1, 1)
            with buffer._backend.guard:
                signal.raise_signal(number)
                assert (dumps(), len(handled)) == (2, 1)
            assert (dumps(), len(handled)) == (2, 2)
        finally:
            faulthandler.unregister(number)
        add_sample(buffer, 2)
        signal.raise_signal(number)
        assert (dumps(), len(handled)) == (2, 3)


def test_system_calls_that_were_told_to_restart_still_do():
    """C's `read` is called directly, since Python would repeat an interrupted one by itself."""

    def signal_then_write():
        for _ in range(10):
            time.sleep(0.005)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        os.write(writing, b"x")

    (reading, writing), thread = os.pipe(), threading.Thread(target=signal_then_write)
    with handling(signal.SIGUSR1, lambda *_: None):
        signal.siginterrupt(signal.SIGUSR1, False)
        add_sample(rllib_mabuffers.PathReplayBuffer(9), 0)
        thread.start()
        count = ctypes.CDLL(None).read(reading, ctypes.create_string_buffer(1), 1)
        thread.join()
    os.close(reading), os.close(writing)
    assert count == 1
