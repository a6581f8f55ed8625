"""Print Kubernetes YAML that runs a config or its sweep, with one pod for each of its `workers`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tfdist.cli.arguments import add_config, at_least, read_given_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--image", required=True, metavar="I", help="holds tfdist and the env; see launch/Dockerfile")
    parser.add_argument("--kind", choices=("job", "tfjob"), type=str.lower, default="job", help="default: job")
    parser.add_argument("--name", help="of the objects (default: from the config's directory or env)")
    parser.add_argument("--gpus", type=at_least(0), default=0, metavar="N", help="for the chief (default 0)")
    parser.add_argument("--memory", default="4Gi", metavar="SIZE", help="for each pod (default 4Gi)")
    parser.add_argument("--storage", default="10Gi", metavar="SIZE", help="for the checkpoints (default 10Gi)")
    parser.add_argument("--claim", metavar="NAME", help="an existing PersistentVolumeClaim to keep the run in")
    parser.add_argument("--token-secret", metavar="NAME", help="an existing Secret whose key `token` is the token")
    parser.add_argument(
        "--tls-secret", metavar="NAME", help="a Secret with tls.crt, tls.key and ca.crt, for mutual TLS"
    )


def run(arguments: argparse.Namespace) -> None:
    from tfdist.cluster.launch.manifests import Deployment, name_from, render, worker_pods
    from tfdist.cluster.spec import spare_workers
    from tfdist.cluster.wire.keys import keys_of
    from tfdist.cluster.wire.token import find_token
    from tfdist.config.references import as_written, variables_in

    config = read_given_config(arguments, env_is_optional=False)
    name = arguments.name or name_from(
        Path(config.directory).name if config.directory else str(config.env or ("data" if config.data else "live"))
    )
    options = {
        key: getattr(arguments, key)
        for key in ("image", "gpus", "memory", "storage", "claim", "token_secret", "tls_secret")
    }
    # The run's token is the same at each rendering, and does not reveal the user's own.
    needs_token = not (arguments.token_secret or config.security.open)
    options["token"] = keys_of(find_token(None).text).derive(f"kubernetes {name}") if needs_token else None
    if config.sweep:
        from tfdist.sweeps.space import Space

        Space(config)  # so that a mistake shows here, and not in a pod
    print(render(config, Deployment(name=name, tfjob=arguments.kind == "tfjob", **options)), end="")
    if variables := variables_in(as_written(config, given_only=True)):
        print(
            f"The pods need {', '.join(variables)}. Unless the image sets them, put them in a Secret: "
            f"kubectl create secret generic {name}-env --from-env-file=FILE",
            file=sys.stderr,
        )
    if spare := spare_workers(config, worker_pods(config) * config.worker_processes):
        print(f"Warning: {spare}", file=sys.stderr)
