"""The one port that nodes and gateways dial."""
