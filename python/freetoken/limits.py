"""What one request may ask for. Each is well above real use, and docs/operations.md states them."""

BODY_BYTES = 16 << 20
HEADER_BYTES = 64 << 10
SCHEMA_CHARACTERS = 2 << 20  # of a schema, regex or grammar, and of all tools together
CHOICES = 128  # for each prompt
PROMPTS = 256
ALL_CHOICES = 4096
COPIED_BYTES = 128 << 20  # of what every choice carries to the scheduler
MESSAGES = 20_000  # and as many blocks or calls in one
STOPS, STOP_CHARACTERS = 256, 1024
CONVERTED_TOKENS = 1 << 20  # by /tokenize, /detokenize and count_tokens, unless the context is longer
