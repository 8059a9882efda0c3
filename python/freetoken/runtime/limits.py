"""Upper limits on requests. Each is well above real use, and docs/operations.md lists them."""

BODY_BYTES = 16 << 20
BODY_MARKS = 1_000_000  # occurrences of "[", "{" and ":", which bound the time that parsing blocks every stream
HEADER_BYTES = 64 << 10
SCHEMA_CHARACTERS = 2 << 20  # in a schema, regex or grammar, and in all tools together
CHOICES = 128  # `n`, for each prompt
PROMPTS = 256
ALL_CHOICES = 4096  # prompts times `n`
REQUEST_BYTES = 512 << 20  # the memory that all of one request's choices take while queued
HELD_BYTES = 1 << 30  # the memory of all open requests; beyond it, only small requests are admitted
MESSAGES = 20_000  # in a conversation; also the content blocks or tool calls in one message
STOPS = 256  # stop strings
STOP_CHARACTERS = 1024  # in one stop string
CONVERTED_TOKENS = 1 << 20  # in /tokenize, /detokenize and count_tokens, unless the context is longer
