"""From a caller's words to what git is asked: dates, lists of files, and the spellings of names."""
