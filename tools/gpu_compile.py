"""Compile the steps that tools/gpu_export.py wrote for an A100, and print the memory that XLA assigns to each.

    pip install jax jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12 tabulate
    python tools/gpu_compile.py exported/*.json.gz

This needs no GPU and no TensorFlow. Without a GPU, XLA times no kernels, so cuDNN's workspaces are not in the figures.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"  # JAX then loads its plugin for CUDA, but does not look for a GPU.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jaxlib.xla_client import DeviceList
from tabulate import tabulate

from tools.gpu_run import allocated_bytes, module_of

# The A100 with 80 GB, from NVIDIA's data sheet and the limits of compute capability 8.0.
A100 = """
platform_name: "CUDA"
device_description_str: "A100 80GB"
dnn_version_info { major: 9 minor: 8 }
gpu_device_info {
  cuda_compute_capability { major: 8 }
  core_count: 108
  fpus_per_core: 64
  clock_rate_ghz: 1.41
  device_memory_size: 85899345920
  memory_bandwidth: 2039000000000
  l2_cache_size: 41943040
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="files that tools/gpu_export.py wrote")
    paths = parser.parse_args(argv).files
    (gpu,) = topologies.get_topology_desc(platform="cuda", target_config=A100, topology="1x1x1").devices
    rows = []
    for exported in (json.loads(gzip.decompress(path.read_bytes())) for path in paths):
        sizes = {}
        for mode, program in exported["programs"].items():
            with mlir.make_ir_context():
                module = mlir.ir.Module.parse(module_of(program, len(exported["batch"])))
                sizes[mode] = allocated_bytes(gpu.client.compile(module, DeviceList((gpu,)), get_compile_options(1, 1)))
        plain = sizes.pop("plain")
        shares = {mode: f"{nbytes / plain:.2f}" for mode, nbytes in sizes.items()}
        rows.append({"model": exported["model"], "batch": exported["size"], "plain": f"{plain >> 20} MiB", **shares})
        print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
