"""Sick GPUs: what follows from their faults, accepting them, and repairing their nodes."""
