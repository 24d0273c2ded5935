"""What gateways report, and what it is used for."""
