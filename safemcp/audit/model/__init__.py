"""What readers, rules and reports pass to one another: containers, host paths and findings."""
