"""Sick GPUs: recording their faults, accepting them, and repairing their nodes."""
