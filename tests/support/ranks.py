"""Run a worker module's checks in several processes, on loopback."""

import os
import re
import socket
import subprocess
import sys

from tests.support.pages import ROOT


def launch(ranks, arguments, torchrun, environment, worker):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    if torchrun:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
        launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    else:
        launcher = []
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    command = [sys.executable, *launcher, "-m", worker, *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=500)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its workers
    assert process.returncode == 0, output
    return output


def run_checks(worker, ranks, backend, directory, checks, torchrun=False, **environment):
    """Each check's output. Under torchrun they share processes; otherwise each forks its own, so all get a result."""
    output = launch(ranks, [backend, str(directory), *checks], torchrun, environment, worker)
    return {name: "".join(re.findall(rf"<{name}>(.*?)</{name}>", output, re.DOTALL)) or output for name in checks}


def assert_passed(output, ranks, name):
    assert set(re.findall(rf"rank (\d+) passed {name} ", output)) == set(map(str, range(ranks))), output
