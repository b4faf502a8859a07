"""Each loss equals a plain one from its paper, in value and gradient, with any set of options.

The references take one step at a time, and use only the modules' encoders and heads.
"""

import itertools
import math

import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from scipy.optimize import brentq

from rllib_mabuffers import ApexDQNConfig, DQNConfig, R2D2Config, SACConfig
from rllib_mabuffers.algorithms.returns import rescaled, unscaled
from rllib_mabuffers.compat.learners import take_td_errors
from rllib_mabuffers.compat.versions import RAY

from ..batches.helpers import P

GAMMA, ACTIONS = 0.9, spaces.Discrete(3)
PLAIN = spaces.Box(-9, 9, (2,))
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(3), obs=PLAIN)
SMALL = {name: [4] for name in ("fcnet_hiddens", "head_fcnet_hiddens", "fusionnet_hiddens")}
LSTM = SMALL | {"use_lstm": True, "lstm_cell_size": 3, "max_seq_len": 5}

# Pieces of episodes: (masks, actions, rewards, whether it terminates, burn-in, weight).
PIECES = [
    (
        ["111", "101", "011", "110", "111", "010"],
        [0, 2, 1, 0, 2],
        [1, -2, 0.5, 3, 0],
        False,
        2,
        0.5,
    ),
    (["100", "111", "011", "000"], [0, 1, 2], [0, 9, -0.3], True, 0, 1.0),
    (["111", "110", "000"], [2, 0], [-7, 0.25], False, 0, 0.8),
]


def options(*names):
    choices = itertools.product([False, True], repeat=len(names))
    cases = [{name for name, on in zip(names, own, strict=True) if on} for own in choices]
    return pytest.mark.parametrize("on", cases, ids=lambda on: "+".join(sorted(on)) or "plain")


def learner_of(config, observations, actions=ACTIONS):
    """With target networks that differ from the online ones."""
    config.training(gamma=GAMMA).debugging(seed=0)
    learner = config.build_learner_group(spaces={P: (observations, actions)})._learner
    for _, target in learner.module[P].get_target_network_pairs():
        for weights in target.parameters():
            weights.data += 0.3 * torch.randn_like(weights)
    return learner


class Piece:
    def __init__(self, masked, masks, actions, rewards, terminates, burn_in, weight):
        self.masks = [[not masked or bit == "1" for bit in mask] for mask in masks]
        self.x, self.state = torch.randn(len(masks), 2), {n: torch.randn(1, 3) for n in "hc"}
        self.actions, self.rewards, self.terminates = actions, rewards, terminates
        self.masked, self.burn_in, self.weight, self.steps = masked, burn_in, weight, len(actions)

    def seen(self, t):
        mask = torch.tensor(self.masks[t])
        return {"action_mask": mask, "obs": self.x[t]} if self.masked else self.x[t]

    def n_step(self, t, n):
        """The return, the step that it reaches, and the discount of the value there."""
        end = min(t + n, self.steps)
        total = sum(GAMMA**k * reward for k, reward in enumerate(self.rewards[t:end]))
        return total, end, 0 if self.terminates and end == self.steps else GAMMA ** (end - t)

    def row(self, t, n):
        total, end, discount = self.n_step(t, n)
        values = {"actions": self.actions[t], "rewards": float(total), "terminateds": not discount}
        values |= {"n_step": end - t, "weights": self.weight}
        tensors = {name: torch.as_tensor(value) for name, value in values.items()}
        return tensors | {"obs": self.seen(t), "new_obs": self.seen(end)}

    def sequence(self):
        rows = [self.row(t, 1) for t in range(self.steps)]
        padding = [tree.map_structure(torch.zeros_like, rows[0])] * (5 - self.steps)
        flags = {"loss_mask": self.steps, "is_burn_in": self.burn_in}
        flags = {name: torch.arange(5) < count for name, count in flags.items()}
        return stacked(rows + padding) | flags | {"state_in": self.state}


def stacked(rows):
    return tree.map_structure(lambda *own: torch.stack(own), *rows)


def transitions(pieces, n):
    return stacked([piece.row(t, n) for piece in pieces for t in range(piece.steps)])


def outcome(learner, rows):
    """The learner's loss, errors and gradients."""
    batch = {P: rows}
    losses = learner.compute_losses(fwd_out=learner.module.forward_train(batch), batch=batch)
    gradients = {
        p: g.clone() for p, g in learner.compute_gradients(losses).items() if g is not None
    }
    return losses[P].item(), take_td_errors([learner.metrics.reduce()])[P], gradients


def assert_gradients(found, loss, weights):
    for own, expected in zip(
        weights, torch.autograd.grad(loss, weights, retain_graph=True), strict=True
    ):
        torch.testing.assert_close(found[own], expected, atol=1e-5, rtol=1e-4)


def h(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x


class PlainDQN:
    def __init__(self, module, on):
        self.module, self.on = module, on
        self.atoms = np.linspace(-4, 4, 5).tolist()

    def scores(self, piece, prefix):
        """For each observation and action: its value, or the probabilities of its atoms."""
        encoder, af, vf = (getattr(self.module, prefix + n, None) for n in ("encoder", "af", "vf"))
        state, found = {name: own[None] for name, own in piece.state.items()}, []
        for t, mask in enumerate(piece.masks):
            if "recurrent" in self.on:
                if t == piece.burn_in:
                    state = {name: own.detach() for name, own in state.items()}
                out = encoder({"obs": piece.x[t][None, None], "state_in": state})
                latent, state = out["encoder_out"][0], out["state_out"]
            else:
                latent = encoder({"obs": piece.x[t][None]})["encoder_out"]
            scores = af(latent).reshape(3, -1)
            if "dueling" in self.on and any(mask):
                scores = vf(latent) + scores - scores[mask].mean(0)
            found.append(scores.softmax(1) if "atoms" in self.on else scores[:, 0])
        return found

    def mean(self, score):
        return sum(p * z for p, z in zip(score, self.atoms, strict=True)) if score.ndim else score

    def projected(self, total, discount, probabilities):
        """Algorithm 1 of Bellemare et al."""
        m = [0.0] * 5
        for p, z in zip(probabilities, self.atoms, strict=True):
            b = (min(4, max(-4, total + discount * z)) + 4) / 2
            low = math.floor(b)
            m[low] += p * (low + 1 - b)
            m[min(4, low + 1)] += p * (b - low)
        return m

    def terms(self, piece, n):
        """Each counted step's loss and error."""
        online, target = self.scores(piece, ""), self.scores(piece, "_target_")
        for t in range(piece.burn_in if "recurrent" in self.on else 0, piece.steps):
            total, end, discount = piece.n_step(t, n)
            chooser = (online if "double" in self.on else target)[end]
            allowed = [action for action in range(3) if piece.masks[end][action]]
            best = max(allowed, key=lambda action: self.mean(chooser[action]), default=None)
            taken = online[t][piece.actions[t]]
            if "atoms" in self.on:
                later = [0, 0, 1, 0, 0] if best is None else target[end][best].tolist()
                m = self.projected(total, discount, later)
                loss = -sum(share * p.log() for share, p in zip(m, taken, strict=True))
                error = loss + sum(share * math.log(share) for share in m if share)
            else:
                later = 0 if best is None else target[end][best].item()
                wanted = total + discount * later
                if "rescaled" in self.on:
                    wanted = h(total + discount * brentq(lambda x, y: h(x) - y, -1e6, 1e6, later))
                error = abs(taken - wanted)
                huber = error**2 / 2 if error < 1 else error - 0.5
                loss = error**2 if "mse" in self.on else huber
            yield piece.weight * loss, error.item()


def check_dqn(config, on, pieces=PIECES):
    n = 3 if "n_step" in on else 1
    config.training(double_q="double" in on, dueling="dueling" in on, n_step=n, v_min=-4, v_max=4)
    config.training(num_atoms=5 if "atoms" in on else 1, value_rescaling="rescaled" in on)
    config.training(td_error_loss_fn="mse" if "mse" in on else "huber")
    config.rl_module(model_config=LSTM if "recurrent" in on else SMALL)
    learner = learner_of(config, MASKED if "masked" in on else PLAIN)
    pieces = [Piece("masked" in on, *own) for own in pieces]
    rows = stacked([p.sequence() for p in pieces]) if "recurrent" in on else transitions(pieces, n)
    loss, errors, gradients = outcome(learner, rows)
    if "recurrent" in on:
        errors = errors[rows["loss_mask"] & ~rows["is_burn_in"]]

    reference = PlainDQN(learner.module[P], on)
    terms, expected = zip(*(own for p in pieces for own in reference.terms(p, n)), strict=True)
    assert loss == pytest.approx((sum(terms) / len(terms)).item(), rel=1e-5)
    assert errors == pytest.approx(expected, abs=1e-4)
    weights = [own for own in learner.module[P].parameters() if own.requires_grad]
    assert_gradients(gradients, sum(terms) / len(terms), weights)
    return learner, gradients


@options("double", "dueling", "atoms", "n_step", "recurrent", "masked")
def test_dqn(on):
    check_dqn(DQNConfig(), on)


@pytest.mark.parametrize("other", ["double", "dueling", "n_step", "recurrent", "masked"])
def test_dqn_with_the_squared_error(other):
    check_dqn(DQNConfig(), {"mse", other})


@options("double", "n_step", "recurrent", "masked")
def test_dqn_with_rescaled_values(on):
    check_dqn(DQNConfig(), on | {"rescaled"})


def test_rescaling_is_undone_to_the_precision_of_its_floats():
    returns = torch.tensor([0, 0.01, -0.3, 1, -333, 1e4, -1e7])
    assert rescaled(returns).tolist() == pytest.approx(list(map(h, returns.tolist())), rel=1e-4)
    torch.testing.assert_close(unscaled(rescaled(returns)), returns, atol=1e-6, rtol=1e-6)


@options("atoms", "masked")
def test_apex(on):
    check_dqn(ApexDQNConfig(), on | {"double", "dueling", "n_step"})


@options("masked")
def test_r2d2(on):
    on |= {"double", "dueling", "n_step", "recurrent", "rescaled", "mse"}
    check_dqn(R2D2Config().training(burn_in_len=2), on)


@pytest.mark.parametrize("burn_ins", [(0, 0, 0), (2, 2, 0), (1, 0, 1), (4, 0, 0)])
def test_padding_that_is_skipped_changes_no_loss(burn_ins):
    """With many short sequences, only the long ones are read to their end."""
    pieces = [(*own[:4], burn_in, own[5]) for own, burn_in in zip(PIECES, burn_ins, strict=True)]
    on = {"double", "dueling", "n_step", "recurrent", "masked"}
    check_dqn(DQNConfig(), on, [pieces[2], pieces[0], *[pieces[2]] * 3, pieces[1]])


@options("double", "atoms")
def test_dqn_with_rllibs_own_module(on):
    check_dqn(DQNConfig().rl_module(rl_module_spec=RLModuleSpec(DefaultDQNTorchRLModule)), on)


def test_the_value_stream_of_a_distributional_head_has_an_effect():
    learner, gradients = check_dqn(DQNConfig(), {"dueling", "atoms"})
    assert all(gradients[own].abs().max() > 1e-4 for own in learner.module[P].vf.parameters())


def test_a_return_beyond_the_last_atom_stays_on_it():
    """With these bounds, RLlib's index of the last atom rounds up past it."""
    for top, atoms in itertools.product([0.7, 1.3, 9.9], [4, 8]):
        config = DQNConfig().training(num_atoms=atoms, v_min=-0.1, v_max=top)
        learner = learner_of(config.rl_module(model_config=SMALL), PLAIN)
        rows = transitions([Piece(False, *PIECES[0])], 1) | {"rewards": torch.full((5,), 99.0)}
        last = learner.module[P].compute_q_values(rows)["qf_probs"][range(5), rows["actions"], -1]
        assert outcome(learner, rows)[1] == pytest.approx(-last.log().detach(), abs=1e-4)


class PlainSAC:
    def __init__(self, learner, on):
        self.module, self.on = learner.module[P], on
        self.critics = ["qf", "qf_twin"] if "twin" in on else ["qf"]
        self.alpha = learner.curr_log_alpha[P].exp()[0]

    def run(self, name, x, action=None):
        batch = {"obs": x[None]}
        if action is not None and RAY >= (2, 61):
            batch["actions"] = action[None]
        elif action is not None:  # Ray 2.49's critics take one vector.
            batch["obs"] = torch.cat([x, action])[None]
        latent = getattr(self.module, name + "_encoder")(batch)["encoder_out"]
        return getattr(self.module, name)(latent)[0]

    def q(self, name, x, action):
        return self.run(name, x)[action] if "discrete" in self.on else self.run(name, x, action)[0]

    def choices(self, x, mask, noise):
        """(probability, action, log-probability) for each action that the expectation is over."""
        out = self.run("pi", x)
        if "discrete" in self.on:
            total = sum(out[action].exp() for action in range(3) if mask[action])
            return [(out[a].exp() / total, a, out[a] - total.log()) for a in range(3) if mask[a]]
        mean, std = out[:2], out[2:].exp()
        action = (mean + std * noise).tanh()
        gaussian = -(noise**2) / 2 - std.log() - math.log(2 * math.pi) / 2
        return [(1, action, (gaussian - (1 - action**2).log()).sum())]

    def soft_value(self, prefix, x, choices):
        def least(action):
            return min(self.q(prefix + name, x, action) for name in self.critics)

        return sum(p * (least(a) - self.alpha.item() * log_p) for p, a, log_p in choices)

    def terms(self, piece, t, n, action, noise, next_noise):
        total, end, discount = piece.n_step(t, n)
        later = self.choices(piece.x[end], piece.masks[end], next_noise)
        y = total + discount * float(self.soft_value("target_", piece.x[end], later))
        errors = [self.q(name, piece.x[t], action) - y for name in self.critics]
        now = self.choices(piece.x[t], piece.masks[t], noise)
        target = 0.7 * math.log(sum(piece.masks[t])) if "discrete" in self.on else -2
        return {
            "qf": sum(piece.weight * error**2 / 2 for error in errors),
            "pi": -self.soft_value("", piece.x[t], now),
            "alpha": -self.alpha * (float(sum(p * log_p for p, _, log_p in now)) + target),
            "error": sum(map(abs, errors)) / len(errors),
        }


def check_sac(config, on):
    n, bounds = 3 if "n_step" in on else 1, spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))
    config.training(twin_q="twin" in on, n_step=n, initial_alpha=0.4).rl_module(model_config=SMALL)
    config.environment(normalize_actions="bounds" not in on)
    learner = learner_of(
        config, MASKED if "masked" in on else PLAIN, ACTIONS if "discrete" in on else bounds
    )
    pieces = [Piece("masked" in on, *own) for own in PIECES]
    rows, actions = transitions(pieces, n), torch.rand(10, 2) * 2 - 1
    if "discrete" in on:
        actions = rows["actions"]
    else:
        scaled = torch.stack([2 * actions[:, 0], (actions[:, 1] + 1) / 2], 1)
        rows["actions"] = scaled if "bounds" in on else actions
    torch.manual_seed(1)
    loss, errors, gradients = outcome(learner, rows)

    torch.manual_seed(1)
    reference, noises = PlainSAC(learner, on), (torch.randn(10, 2), torch.randn(10, 2))
    steps = [(piece, t, n) for piece in pieces for t in range(piece.steps)]
    terms = stacked(
        [reference.terms(*step, *own) for step, *own in zip(steps, actions, *noises, strict=True)]
    )
    assert errors == pytest.approx(terms.pop("error").tolist(), abs=1e-4)
    assert loss == pytest.approx(sum(own.mean() for own in terms.values()).item(), rel=1e-4)
    named = dict(learner.module[P].named_parameters()) | {"alpha": learner.curr_log_alpha[P]}
    for part, own in terms.items():
        assert_gradients(gradients, own.mean(), [w for n, w in named.items() if n.startswith(part)])


@options("twin", "n_step", "bounds")
def test_sac(on):
    check_sac(SACConfig(), on)


@options("twin", "n_step", "masked")
def test_discrete_sac(on):
    check_sac(SACConfig(), on | {"discrete"})


@options("discrete")
def test_sac_with_rllibs_own_module(on):
    spec = RLModuleSpec(DefaultSACTorchRLModule)
    check_sac(SACConfig().rl_module(rl_module_spec=spec), on | {"twin"})


def test_discrete_sac_stays_finite_with_a_policy_that_is_certain():
    learner = learner_of(SACConfig().rl_module(model_config=SMALL), PLAIN)
    *_, bias = learner.module[P].pi.parameters()
    bias.data = torch.tensor([60.0, -60.0, -600.0])
    loss, errors, gradients = outcome(learner, transitions([Piece(False, *PIECES[0])], 1))
    assert np.isfinite([loss, *errors]).all()
    assert all(own.isfinite().all() for own in gradients.values())
    assert 0 < learner.target_entropy[P] < math.log(3)
