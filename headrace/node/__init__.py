"""All that a server does, apart from speaking HTTP."""
