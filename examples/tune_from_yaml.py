"""Runs the Tune experiment in a YAML file with the keys `run`, `stop` and `config`."""

from examples import local_ray

import argparse
from pathlib import Path

import yaml
from ray import tune

import rllib_mabuffers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("--results", type=Path, default=local_ray.USER_HOME / "ray_results")
    args = parser.parse_args()
    try:
        experiment = yaml.safe_load(args.experiment.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        parser.error(f"cannot read {args.experiment}: {error}")
    if not isinstance(experiment, dict) or experiment.keys() != {"run", "stop", "config"}:
        parser.error(f"{args.experiment} must have exactly the keys run, stop and config")

    local_ray.start()
    rllib_mabuffers.register()
    run = tune.RunConfig(
        stop=experiment["stop"], storage_path=str(args.results.resolve()), verbose=0
    )
    results = tune.Tuner(experiment["run"], param_space=experiment["config"], run_config=run).fit()
    for result in results:
        if result.error:
            raise SystemExit(result.error)
        mean = result.metrics["env_runners"]["episode_return_mean"]
        print(f"mean return {mean:6.1f}  {result.config['replay_buffer_config']}")


if __name__ == "__main__":
    main()
