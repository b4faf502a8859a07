"""What RLlib's env runners and their group offer only privately, or not in every release."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.torch.torch_rl_module import TorchRLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.utils import _gym_env_creator
from ray.rllib.utils.debug import update_global_seed_if_necessary
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME as _CLOCK
from ray.tune.registry import ENV_CREATOR, _global_registry

from .versions import RAY

# Before Ray 2.50 a runner group passes on neither tags nor arguments, though its manager takes
# both. RLlib makes no such requests of its own there, so all answers are to ours.
_GROUP_TAKES_TAGS = RAY >= (2, 50)


def send_request(group: Any, runner: int, method: str, arguments: dict[str, Any]) -> None:
    """Call `method` of one remote runner, without waiting for it."""
    if _GROUP_TAKES_TAGS:
        group.foreach_env_runner_async(method, method, kwargs=arguments, remote_worker_ids=[runner])
    else:
        manager = group._worker_manager
        manager.foreach_actor_async(method, kwargs=arguments, remote_actor_ids=[runner])


def ready_answers(group: Any, method: str, timeout: float) -> list[tuple[int, Any]]:
    """(runner, answer) of the calls of `method` that are done, or are within `timeout` seconds."""
    tags = {"tags": method} if _GROUP_TAKES_TAGS else {}
    return list(group.fetch_ready_async_reqs(timeout_seconds=timeout, **tags))


def force_weights(runner: Any, weights: dict[str, Any]) -> None:
    """Set a runner's weights, even if they are no newer than its own, which it would ignore."""
    runner._weights_seq_no = 0
    runner.set_state(weights)


def sample_once(runner: Any, steps: int | None = None) -> list[Any]:
    """A runner's next episodes, given the `steps` that the whole run has sampled.

    Ray 2.61 moves the clock of a runner's epsilon only between iterations. And RLlib seeds the envs
    again whenever it resets them all, which for complete episodes is before every sample.
    """
    if steps is not None and hasattr(runner, _CLOCK):
        setattr(runner, _CLOCK, steps)
    episodes: list[Any] = runner.sample()
    runner._seed = None
    return episodes


def start_afresh(runner: Any, steps: int, connectors: dict[str, Any]) -> None:
    """Have a runner go on with new episodes, from a run that has sampled `steps` steps.

    A seeded runner gets a seed that follows from those steps, or it would replay the run's start.
    """
    # Ray 2.49's runners count only their own steps.
    own = steps if hasattr(runner, _CLOCK) else steps // max(1, runner.config.num_env_runners)
    runner.set_state(copy.deepcopy(connectors) | {_CLOCK: own})
    runner._needs_initial_reset = True
    if runner.config.seed is not None:
        sequence = np.random.SeedSequence([runner.config.seed, runner.worker_index or 0, steps])
        runner._seed = sequence.generate_state(1).item() // 2
        update_global_seed_if_necessary(runner.config.framework_str, runner._seed)


def device_of(runner: Any) -> Any:
    return runner._device


def weights_number(runner: Any) -> int:
    """How many updates the runner's weights have had."""
    return int(runner._weights_seq_no)


def set_weights_number(runner: Any, updates: int) -> None:
    runner._weights_seq_no = updates


def modules_of(runner: Any) -> dict[Hashable, Any]:
    if runner.config.is_multi_agent:
        return dict(runner.module.items())
    return {DEFAULT_MODULE_ID: runner.module}


def forward(module: Any, batch: dict[str, Any], explore: bool, t: int) -> dict[str, Any]:
    """A runner's call of its module, which is left in evaluation mode.

    RLlib would switch every layer's mode twice, although a runner's module never trains.
    """
    name = "forward_exploration" if explore else "forward_inference"
    if getattr(getattr(module, name), "__func__", None) is getattr(TorchRLModule, name):
        name = "_" + name
        if module.training:
            module.eval()
    method = getattr(module, name)
    return dict(method(batch, t=t) if explore else method(batch))


def scheduled(schedule: Any, t: int) -> float:
    """As `schedule.update(t)`, which makes a new tensor for `get_current_value` every time."""
    if not schedule.use_schedule:
        return float(schedule.update(t))
    value = float(schedule._schedule.value(t))
    if abs(value - schedule._curr_value.item()) > 1e-7:
        schedule._curr_value.data.fill_(value)
    return value


def is_registered(env: Any) -> bool:
    """Whether `env` is a name from `tune.register_env`."""
    return isinstance(env, str) and bool(_global_registry.contains(ENV_CREATOR, env))


def rllib_env(env: Any, env_config: Any) -> Any:
    """An env as RLlib makes it, but without Gymnasium's checker, which is for one agent."""
    if is_registered(env):
        return _global_registry.get(ENV_CREATOR, env)(env_config)
    if isinstance(env, str):
        env_config = {"disable_env_checker": True, **env_config}
    return _gym_env_creator(env_config, env)


@contextlib.contextmanager
def making_envs_by(config: Any, make: Callable[[Any], Any] | None) -> Iterator[None]:
    """Within the block, a runner makes each env by calling `make` on the env's config."""
    given = config.env
    if make is not None:  # Ray 2.49 would call a class, but no function.
        config.env = type("Env", (), {"__new__": lambda _, env_config: make(env_config)})
    try:
        yield
    finally:
        config.env = given


class SelectivelyReporting(EnvRunner):
    """A runner that reports its episodes' returns and lengths only if `_reports_returns`."""

    _reports_returns = True

    def _log_episode_metrics(self, *args: Any, **kwargs: Any) -> None:
        if self._reports_returns:
            super()._log_episode_metrics(*args, **kwargs)
