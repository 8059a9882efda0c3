"""Chat templates, conversation history, reasoning, and tool-call formats."""
