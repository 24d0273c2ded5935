"""Models, their replicas, logs and routes."""
