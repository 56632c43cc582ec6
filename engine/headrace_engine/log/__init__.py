"""The log: streams of events, and the segment files that hold their older parts."""
