"""Between the store and the planner."""
