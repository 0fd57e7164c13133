"""Workers on Ray beside Ray Data, on one local cluster.

Ray looks for outside addresses when it can, so this runs only where loopback is the sole network
interface: tools/loopback-only python -m benchmarks.remote
"""

import logging
import os
import socket
import sys
from contextlib import closing
from functools import partial

from benchmarks.suite import Suite
from benchmarks.timing import throughput
from benchmarks.workloads import Workload, workload

SECONDS = 4
WAVE = 128  # no fewer samples than a worker of either kind delivers at once

suite = Suite("benchmarks.remote", __doc__, ("ours", "ray-data"))


def rate(work: Workload, variant: str) -> float:
    import ray

    with ray.init(logging_level=logging.ERROR, log_to_driver=False):
        if variant == "ours":
            from benchmarks.loaders import plain

            source = plain.batches(work, None, backend="ray")
        else:
            from benchmarks.loaders import ray_data

            source = ray_data.batches(work)
        with closing(source) as batches:
            stride = work.workers * WAVE // work.batch_size
            throughput(batches, 1, stride)  # actors start one by one, so warm up for longer
            return throughput(batches, SECONDS, stride)


for kind in ("jpeg", "images"):
    suite.add(kind, partial(rate, workload(kind, "small")), "samples/s")


def main() -> None:
    args = suite.parse()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray must see only loopback: tools/loopback-only python -m benchmarks.remote")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    with ray.init(
        address="local",
        # A spare slot, or Ray Data's actors would leave none for its other tasks.
        num_cpus=max(len(os.sched_getaffinity(0)), 3),
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    ) as cluster:
        os.environ["RAY_ADDRESS"] = cluster.address_info["gcs_address"]
        suite.run(args)


if __name__ == "__main__":
    main()
