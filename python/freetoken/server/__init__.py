"""The HTTP front end. The APIs' formats are in `freetoken.protocol`."""
