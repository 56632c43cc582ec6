"""The parts of the file source: which file is which, and what each has that is unread."""
