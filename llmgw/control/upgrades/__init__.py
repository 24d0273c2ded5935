"""Rolling a release over the fleet."""
