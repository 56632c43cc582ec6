"""Flink SQL in streaming mode, on a local mini-cluster, with exactly-once checkpoints."""

import os

from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableEnvironment

OPTIONS = {"workers": 2, "checkpoint_s": 5, "jvm": "-XX:+UseParallelGC -Xmx1g"}


def files(path):
    return f"""WITH ('connector' = 'filesystem', 'path' = '{path.as_uri()}',
        'format' = 'json', 'json.timestamp-format.standard' = 'ISO-8601')"""


def environment(args):
    os.environ["JAVA_TOOL_OPTIONS"] = args.jvm
    os.environ["FLINK_LOG_DIR"] = str(args.out)
    # Without this PyFlink starts a Python worker server on every interface. Pure SQL does not use it.
    os.environ["_python_worker_execution_mode"] = "process"  # noqa: SIM112

    config = Configuration()
    for key, value in {
        "parallelism.default": str(args.workers),
        "pipeline.object-reuse": "true",
        "table.local-time-zone": "UTC",
        "execution.checkpointing.interval": f"{args.checkpoint_s} s",
        "execution.checkpointing.mode": "EXACTLY_ONCE",
        "execution.checkpointing.dir": args.state.as_uri(),
        "restart-strategy.type": "none",
        "rest.address": "127.0.0.1",
        "rest.bind-address": "127.0.0.1",
        "jobmanager.rpc.address": "127.0.0.1",
        "jobmanager.bind-host": "127.0.0.1",
        "taskmanager.host": "127.0.0.1",
        "taskmanager.bind-host": "127.0.0.1",
    }.items():
        config.set_string(key, value)

    settings = EnvironmentSettings.new_instance().in_streaming_mode().with_configuration(config)
    return TableEnvironment.create(settings.build())
