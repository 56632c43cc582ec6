"""Services written in Python, and the protocol by which Headrace calls one that is hosted."""
