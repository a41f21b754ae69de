"""Two Ray nodes on loopback. Prints the address, kills the second node at a line of input, and ends with its input."""

import os
import sys

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Ray's dashboard asks cloud metadata servers where it runs, even with usage statistics off. So it never starts.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *arguments, **options: None

if __name__ == "__main__":
    options = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster()
    try:
        cluster.add_node(**options, include_dashboard=False)
        second = cluster.add_node(**options)
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
            print("killed", flush=True)
    finally:
        cluster.shutdown()
