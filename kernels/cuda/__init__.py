"""The CUDA driver, and copies between the host and the device."""
