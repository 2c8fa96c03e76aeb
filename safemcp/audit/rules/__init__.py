"""What is dangerous, and how much, whichever file said it."""
