"""A node's half of its turn of maintenance: scripts and checks."""
