"""Alerts that fire and resolve."""
