"""Disables the telemetry of every dependency that has any. Import it before those libraries."""

import os

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY='1',
    OPENVINO_TELEMETRY_OPTOUT='1',  # or `import openvino` creates a client ID and sends an event
    ORT_DISABLE_TELEMETRY='1',  # or onnxruntime creates a device ID and starts an uploader
)
