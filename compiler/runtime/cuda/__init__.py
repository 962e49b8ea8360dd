"""Running on an NVIDIA GPU. NVIDIA's packages are imported, and the GPU is touched, only once something must run."""
