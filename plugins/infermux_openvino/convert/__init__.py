"""From a checkpoint to OpenVINO IR."""
