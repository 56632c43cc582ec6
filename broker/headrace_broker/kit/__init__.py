"""Services written in Python, and the server that hosts one."""
