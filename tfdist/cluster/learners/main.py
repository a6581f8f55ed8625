"""The learner task: a bare `tf.distribute.Server`, to which the chief sends the update's graph and its inputs."""

import contextlib
import json
from typing import NoReturn

from tfdist.cluster.processes.child import SupervisorLink, import_tensorflow_alone
from tfdist.cluster.processes.resources import tune_tensorflow
from tfdist.cluster.ps.variables import bypass_proxy
from tfdist.cluster.task_start import Launch
from tfdist.cluster.tensorflow_ports import restrict_open_port
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire import server
from tfdist.cluster.wire.calls import Forgotten
from tfdist.config.values import split_address
from tfdist.core.errors import EnvCrash
from tfdist.core.quiet import silenced

GROUP_LEADER = "/job:learner/replica:0/task:0"


def main(launch: Launch, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    """Serves the chief until that forgets this process. A server cannot start afresh, so the process then ends."""
    tune_tensorflow()
    tf = import_tensorflow_alone()
    connection = launch.connect()

    def serve(welcome: pb.Welcome) -> NoReturn:
        addresses = json.loads(welcome.setup)
        host, port = split_address(addresses[launch.task.index])
        server.refuse_taken_port(server.EVERY_INTERFACE, port, "learner")
        for address in addresses:
            bypass_proxy(split_address(address)[0])
        config = tf.compat.v1.ConfigProto()
        config.experimental.collective_group_leader = GROUP_LEADER
        with silenced():
            own = tf.distribute.Server(
                {"learner": addresses}, "learner", launch.task.index, "grpc", config, start=False
            )
            warnings = restrict_open_port(launch.task.name, server.listen_hosts(host), port)
            own.start()
        with contextlib.suppress(Forgotten):
            connection.idle(welcome, warnings)
        raise EnvCrash("has ended, since the learners must start afresh")

    connection.serve(serve)
