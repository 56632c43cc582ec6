"""Alerts: the stages that raise them and act on them, and the desk that sees them delivered."""
