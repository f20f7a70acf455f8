"""`serve run CONFIG` on a cluster of two Ray nodes, both on this machine."""

import os
import sys

from harness.cluster import find_free_port

if __name__ == "__main__":
    os.environ.setdefault("RAY_SERVE_WORKER_PROXY_HTTP_PORT", str(find_free_port()))
    os.environ["RAY_AUTH_MODE"] = "token"
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray.cluster_utils import Cluster
    from ray.serve.scripts import run

    ensure_token_if_auth_enabled(create_token_if_missing=True)
    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**28}
    cluster = Cluster(
        initialize_head=True, head_node_args=node | {"dashboard_port": find_free_port()}
    )
    cluster.add_node(**node)
    run.main([sys.argv[1], "--address", cluster.address])
