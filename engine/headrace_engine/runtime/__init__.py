"""What supervises runs and changes their documents."""
