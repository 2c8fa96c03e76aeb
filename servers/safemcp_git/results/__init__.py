"""What a result says beyond git's own output: its bounds, what was not run, and what was damaged."""
