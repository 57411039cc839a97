#!/usr/bin/env bash
# The GPU tests and benchmarks, on formula weights. After `make setup` it needs no network.
set -euo pipefail
cd "$(dirname "$0")/.."
export REELQA_REQUIRE_GPU=1 HF_HUB_OFFLINE=1

nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv
.venv/bin/pytest -m gpu
.venv/bin/pytest tests/features -k "c3d or copes or timm"
.venv/bin/python -m benchmarks extraction networks models operators training attention epoch
