"""The planner for the roll container."""
