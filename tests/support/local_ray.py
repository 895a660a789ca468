"""A real Ray that talks to nothing beyond loopback.

Left to itself, Ray finds its address by the route to 8.8.8.8, and asks the clouds' metadata
addresses where it runs, even with usage statistics and the dashboard off.
"""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def local_ray(cpus):
    """For a process of its own: it changes the environment, and Ray must not be imported yet."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # The cloud is looked for only where this file is missing.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            # Not a URL, so the one report that says "statistics are off" has nowhere to go.
            RAY_USAGE_STATS_REPORT_URL="off",
            # Despite its name, this keeps Ray to loopback on Linux too.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_enable_metrics_collection="0",
            RAY_memory_monitor_refresh_ms="0",
            RAY_enable_worker_prestart="0",
            RAY_prestart_worker_first_driver="0",
        )
        import ray

        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},  # Finding a TPU leads to Google's metadata address.
            include_dashboard=False,
            object_store_memory=80 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        )
        try:
            yield ray
        finally:
            ray.shutdown()
