"""What RLlib's env runners and their group offer only privately, or not in every release."""

from typing import Any

from ray.rllib.env.env_runner import EnvRunner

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


def device_of(runner: Any) -> Any:
    return runner._device


class SelectivelyReporting(EnvRunner):
    """A runner that reports its episodes' returns and lengths only if `_reports_returns`."""

    _reports_returns = True

    def _log_episode_metrics(self, *args: Any, **kwargs: Any) -> None:
        if self._reports_returns:
            super()._log_episode_metrics(*args, **kwargs)
