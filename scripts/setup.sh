# Sourced by the other scripts: makes .venv, installs calib into it and activates it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ! cmp -s setup.cfg .venv/installed.cfg; then
    echo "Installing calib with TVM, OpenVINO and PyTorch into .venv; this takes a few minutes, once." >&2
    "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --editable ".[tvm,openvino,huggingface,examples,dev]"
    cp setup.cfg .venv/installed.cfg
fi
export PATH="$PWD/.venv/bin:$PATH"
