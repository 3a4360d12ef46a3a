"""Running programs, recording what ran, and checking the results."""
