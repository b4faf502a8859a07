"""Runs the Tune experiments in a YAML file.

An experiment has the keys `run`, `stop` and `config`, and may have `env` and `num_samples`. The
file holds one experiment, or any number under their names, as RLlib's own files do.
"""

from examples import local_ray

import argparse
import difflib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from ray import tune
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.tune.registry import get_trainable_cls

import rllib_mabuffers

KEYS = ("run", "stop", "config", "env", "num_samples")
NAMES = (*ALGORITHMS, "APEX", "QMIX", "R2D2", "mabuffers/DQN", "mabuffers/SAC")
# The top-level metrics that runs usually stop on. Tune never stops on one that is misspelled.
METRICS = (
    "training_iteration", "time_total_s", "timesteps_total", "agent_timesteps_total",
    "num_env_steps_sampled", "num_env_steps_sampled_lifetime",
    "num_env_steps_trained", "num_env_steps_trained_lifetime",
    "num_agent_steps_sampled", "num_agent_steps_sampled_lifetime", "num_agent_steps_trained",
    "env_runners/episode_return_mean",
)  # fmt: skip


class Experiment(NamedTuple):
    name: str | None
    run: str
    stop: dict[str, float]
    config: dict[str, Any]
    num_samples: int


class Loader(yaml.SafeLoader):
    """Reads numbers as people mean them, and refuses what PyYAML would silently misread."""

    def construct_number(self, node: yaml.ScalarNode) -> float:
        text = node.value
        # 1.000 may be one or a thousand. PyYAML reads 010 as eight, and [1,000] as [1, 0].
        if re.fullmatch(r"[-+]?([1-9]\d{0,2}([.,]\d{3})+|0\d+|\d+,\d+)", text):
            raise ValueError(
                f"line {node.start_mark.line + 1}: the number {text} is ambiguous; "
                "write it like 1000 or 1.5, or in quotes if it is text"
            )
        if node.tag.endswith("int"):
            return self.construct_yaml_int(node)
        value = self.construct_yaml_float(node)
        return int(value) if "e" in text.lower() and value.is_integer() else value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_TAG = "tag:yaml.org,2002:"
_NUMBER = r"[-+]?((\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|\d+([.,]\d+)+)$"
Loader.add_implicit_resolver(_TAG + "float", re.compile(_NUMBER), "-+.0123456789")
Loader.add_implicit_resolver(_TAG + "null", re.compile("None$"), "N")
Loader.add_constructor(_TAG + "int", Loader.construct_number)
Loader.add_constructor(_TAG + "float", Loader.construct_number)


def read(path: Path) -> list[Experiment]:
    """The experiments in a file, or a `ValueError` that names what is wrong with them."""
    try:
        document = yaml.load(path.read_bytes(), Loader)
    except yaml.YAMLError as error:
        advice = "Check the indents near there, and look for tabs and no-break spaces."
        raise ValueError(f"{error}\n{advice}") from None
    if not (document and isinstance(document, dict)):
        raise ValueError("expected the keys run, stop and config")
    rllib_mabuffers.register()
    if document.keys() & KEYS:
        return [checked(None, document)]
    return [checked(str(name), given) for name, given in document.items()]


def checked(name: str | None, given: Any) -> Experiment:
    if not isinstance(given, dict):
        raise ValueError(f"expected the keys run, stop and config, at the top or under {name}")
    for key in given:
        if key not in KEYS:
            raise ValueError(f"unknown key {key!r}.{hint(key, KEYS)} The keys are {KEYS}")
    typed = str(given.get("run") or "").strip()
    run = next((each for each in NAMES if each.lower() == typed.lower()), None)
    if run is None:
        raise ValueError(f"run must be one of {NAMES}, got {typed!r}.{hint(typed, NAMES)}")
    samples = given.get("num_samples", 1)
    if type(samples) is not int:
        raise ValueError(f"num_samples must be a whole number, got {samples!r}")
    config = checked_config(run, given.get("config") or {}, given.get("env"))
    return Experiment(name, run, checked_stop(given.get("stop")), config, samples)


def checked_stop(stop: Any) -> dict[str, float]:
    if not (stop and isinstance(stop, dict)):
        raise ValueError("stop must hold metrics and their limits, such as training_iteration: 3")
    limits = {}
    for metric, limit in stop.items():
        if metric not in METRICS and "/" not in str(metric) and (nearest := hint(metric, METRICS)):
            raise ValueError(f"stop has the unknown metric {metric!r}.{nearest}")
        try:
            limits[metric] = float(limit)
        except (TypeError, ValueError):
            raise ValueError(f"stop: {metric} must be a number, got {limit!r}") from None
    return limits


def checked_config(run: str, config: Any, env: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ValueError(f"config must hold keys and values, got {config!r}")
    if env is not None and config.setdefault("env", env) != env:
        raise ValueError(f"env is {env!r} beside run, but {config['env']!r} in config")
    # RLlib takes any key without a word, and ignores those that it does not know.
    defaults = get_trainable_cls(run).get_default_config()
    known = {*dir(defaults), *defaults.to_dict(), "multiagent"}
    for key, value in config.items():
        if key not in known and str(key) not in defaults:  # RLlib has other names for some.
            raise ValueError(f"{run} has no config key {key!r}.{hint(key, known)}")
        for each in choices(value):
            if isinstance(each, str) and re.match(f"{_NUMBER}|(true|false)$", each.lower()):
                raise ValueError(f"{key} is the text {each!r}; write it without quotes")
    if not config.get("env") and not config.get("input"):
        raise ValueError("env is missing: give it beside run, or in config")
    for buffer in choices(config.get("replay_buffer_config") or {}):
        if not isinstance(buffer, dict):
            raise ValueError(f"replay_buffer_config must hold keys and values, got {buffer!r}")
        for kind in choices(buffer["type"]) if "type" in buffer else ():
            # This refuses a name that is no buffer's.
            rllib_mabuffers.DQNConfig().training(replay_buffer_config={"type": str(kind)})
    return config


def choices(value: Any) -> Iterator[Any]:
    """The values of a grid search, or `value` itself."""
    if not (isinstance(value, dict) and "grid_search" in value):
        yield value
    elif isinstance(value["grid_search"], list):
        yield from value["grid_search"]
    else:
        raise ValueError(f"grid_search must be a list, got {value['grid_search']!r}")


def hint(word: Any, known: Collection[str]) -> str:
    spellings = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(str(word).lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("--results", type=Path, default=local_ray.USER_HOME / "ray_results")
    args = parser.parse_args()
    if args.results.parts[:1] == ("~",):  # `local_ray` has moved HOME to a temporary directory.
        args.results = local_ray.USER_HOME.joinpath(*args.results.parts[1:])

    try:
        experiments = read(args.experiment)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.experiment}: {error}")

    local_ray.start()
    for name, algorithm, stop, config, samples in experiments:
        run = tune.RunConfig(
            name=name, storage_path=str(args.results.resolve()), stop=stop, verbose=0
        )
        search = tune.TuneConfig(num_samples=samples)
        tuner = tune.Tuner(algorithm, param_space=config, tune_config=search, run_config=run)
        for result in tuner.fit():
            if result.error:
                raise SystemExit(result.error)
            mean = result.metrics.get("env_runners", {}).get("episode_return_mean", float("nan"))
            print(f"mean return {mean:6.1f}  {result.config.get('replay_buffer_config', '')}")


if __name__ == "__main__":
    main()
