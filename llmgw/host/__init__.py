"""One machine: its GPUs, fabrics and services, the doctor, and its own upgrade."""
