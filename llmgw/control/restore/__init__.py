"""Taking the nodes back after a restore: what differs, what is routed meanwhile, and the confirmation."""
