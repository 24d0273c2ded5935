"""The server process: its start, the agent API, embedded Temporal, units and backup."""
