"""What one request may ask for. Each is well above real use, and docs/operations.md states them."""

BODY_BYTES = 16 << 20
BODY_MARKS = 1_000_000  # of [, { and :, since parsing holds up every stream for as long as it takes
HEADER_BYTES = 64 << 10
SCHEMA_CHARACTERS = 2 << 20  # of a schema, regex or grammar, and of all tools together
CHOICES = 128  # for each prompt
PROMPTS = 256
ALL_CHOICES = 4096
REQUEST_BYTES = 512 << 20  # of memory, for all of its choices in the queue
HELD_BYTES = 1 << 30  # by all open requests; past this, only small ones are taken
MESSAGES = 20_000  # and as many blocks or calls in one
STOPS, STOP_CHARACTERS = 256, 1024
CONVERTED_TOKENS = 1 << 20  # by /tokenize, /detokenize and count_tokens, unless the context is longer
