"""A node's half of getting files from other nodes, and of passing them on."""
