"""`<window>`: tumbling, sliding and session windows, which late rows revise."""
