"""Measurements of calib beside its peers. Run each as `python -m benchmarks.NAME --data DIR`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"
os.environ["CI"] = "true"  # The one switch for OpenVINO's telemetry that writes no file.
