"""One small interface, and its back ends."""
