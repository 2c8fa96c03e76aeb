"""One reader for each kind of input. It says what the input would start, and asks the rules about that."""
