"""The process that turns requests into token ids, and token ids into text."""
