"""The parts of bench_costs.py."""
