"""The CUDA driver, NCCL, and copies between the host and the device."""
