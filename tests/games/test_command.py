from types import SimpleNamespace

import pytest

from rllib_mabuffers import GameReplay, cli
from rllib_mabuffers.cli import serve_command
from rllib_mabuffers.core import options
from rllib_mabuffers.games.grpc import server
from tests.helpers import assert_same

from .helpers import OPTIONS, make_game

REQUIRED = "serve --port 0 --window-size 20 --unroll-steps 3 --td-steps 4 --discount 0.9"


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs the command up to where it would listen, and gives what it would serve."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(serve_command.TOKEN_VARIABLE, raising=False)

    def run(flags):
        ran = SimpleNamespace()

        def serve(*given):
            ran.replay, ran.endpoint, ran.snapshot, ran.seconds = given

        monkeypatch.setattr(server, "serve", serve)
        ran.status = cli.main([*REQUIRED.split(), *flags.split()])
        ran.errors = capsys.readouterr().err
        return ran

    return run


def test_every_flag_takes_effect(command, tmp_path):
    for name in ("key", "cert"):
        (tmp_path / name).write_text(name)
    ran = command(
        "--window-size 1e3 --alpha .5 --beta 4e-1 --eps 1E-3 --seed 7 --port 50_051 --host [::1] "
        "--value-support -1e3 1e3 600 --reward-support -1_000 -.5e1 1e1 --token sesame "
        "--snapshot=~/games --snapshot-seconds 1.5 --tls-key=~/key --tls-cert=~/cert "
        "--max-message-bytes 1e6 --max-batch-size 2 --max-streams 3 "
        "--normalize-weights batch --new-priority Held"
    )
    expected = GameReplay(
        1000, 3, 4, 0.9, 0.5, 0.4, 7,
        eps=0.001, value_support=(-1000, 1000, 600), reward_support=(-1000, -5, 10),
        normalize_weights="batch", new_priority="held",
    )  # fmt: skip
    assert (ran.status, ran.errors) == (0, "")
    assert ran.replay.get_state() == expected.get_state()
    tls = b"key", b"cert"
    assert ran.endpoint == server.Endpoint("[::1]", 50051, "sesame", False, tls, 10**6, 2, 3)
    assert (ran.snapshot, ran.seconds) == (str(tmp_path / "games"), 1.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--discount=2", "discount"),
        ("--draw=moves", "draw must be one of"),
        ("--draw=games --alpha=0.5", "alpha must be 0"),
        ("--normalize-weights=max", "normalize_weights must be one of"),
        ("--new-priority=max", "new_priority must be one of"),
        ("--eps -1e-6", "eps must"),
        ("--value-support -inf 1 5", "value_support"),
        ("--max-message-bytes 64MB", "max_message_bytes"),
        ("--tls-key=x", "go together"),
        ("--tls-key= --tls-cert=", "--tls-key must name a file"),
        ("--tls-key=x --tls-cert=absent", "cannot read --tls-cert"),
        ("--snapshot=x", "foreign"),
        ("--snapshot=", "--snapshot must name a file"),
        ("--snapshot=new/", "--snapshot must name a file"),
        ("--snapshot=~", "--snapshot must name a file"),
        ("--snapshot-seconds=5", "needs --snapshot"),
        ("--host=127.0.0.1:50051", "host must"),
        ("--host= --token=t", "host must"),
        ("--token=", "token must"),
    ],
)
def test_the_command_refuses_in_a_line(command, tmp_path, flags, message):
    (tmp_path / "x").write_text("not a snapshot")
    ran = command(flags)
    assert (ran.status, ran.errors.count("\n")) == (1, 1)
    assert message in ran.errors


def test_the_draw_flag_takes_effect(command):
    expected = GameReplay(**OPTIONS, draw="games")
    assert command("--draw games --seed 0").replay.get_state() == expected.get_state()


@pytest.mark.parametrize(("name", "value"), [("normalize_weights", "batch"), ("beta", 0.4)])
def test_a_setting_for_weights_that_are_all_one_is_named(command, monkeypatch, name, value):
    monkeypatch.setattr(options.warn_once, "_given", set())
    ran = command(f"--{name.replace('_', '-')} {value}")
    assert (ran.status, ran.errors.count("\n")) == (0, 1)
    assert f"{name} has no effect" in ran.errors


def test_an_empty_token_variable_is_named(command, monkeypatch):
    monkeypatch.setenv(serve_command.TOKEN_VARIABLE, "")
    assert serve_command.TOKEN_VARIABLE in command("").errors


def test_a_flag_that_another_overrules_is_named(command):
    ran = command("--allow-unauthenticated --token t")
    assert ran.status == 0
    assert "--allow-unauthenticated has no effect" in ran.errors


@pytest.mark.parametrize(("flag", "seed"), [("", 0), ("--seed 0", 0), ("--seed 5", 5)])
def test_only_a_new_seed_replaces_the_saved_random_state(command, tmp_path, flag, seed):
    saved, reseeded = GameReplay(**OPTIONS), GameReplay(**OPTIONS | {"seed": 5})
    for replay in (saved, reseeded):
        replay.save_game(make_game())
    saved.sample(9)
    saved.save(tmp_path / "games")
    expected = (reseeded if seed else saved).sample(32)
    assert_same(command(f"--snapshot games {flag}").replay.sample(32), expected)


def test_a_window_size_with_grouped_digits_is_refused(command):
    ran = command("--window-size 1.000")
    assert (ran.status, "window_size" in ran.errors, "ambiguous" in ran.errors) == (1, True, True)
