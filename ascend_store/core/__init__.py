"""What pages are and when they make a hit. No I/O, no torch and no engine."""
