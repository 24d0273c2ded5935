"""The function of each action, in a file named as that of its declaration in `proto/actions`."""
