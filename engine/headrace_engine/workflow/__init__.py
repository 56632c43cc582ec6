"""The driver for control flow."""
