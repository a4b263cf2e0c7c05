"""A program that runs a Ray cluster for the process that started it, and for as long as that is
connected. It is run by its path, so that it loads neither this package nor torch.

The cluster listens on loopback alone, and contacts nothing. Ray has no option for either, so this
process's Ray is changed, and the caller's is not.
"""

import logging
import os
import sys
import time


def main(owner: int, gpus: int, address_pipe: int) -> None:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray  # It reads those.
    from ray._private import node, state

    # Even without a dashboard Ray starts its process, which probes the clouds' metadata addresses.
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    ray.init(
        "local",
        num_gpus=gpus,
        object_store_memory=1 << 30,  # It holds prompts, results and adapters, briefly.
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.WARNING,
    )
    os.write(address_pipe, f"{ray.get_runtime_context().gcs_address}\n".encode())
    while os.getppid() == owner:
        jobs = state.jobs()  # type: ignore[no-untyped-call]
        if any(job["IsDead"] and job["DriverPid"] == owner for job in jobs):
            break
        time.sleep(0.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
