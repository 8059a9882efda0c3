"""The HTTP front end. It imports no torch."""
