"""Upper limits on requests. Each is well above real use, and docs/operations.md lists them."""

MAX_BODY_BYTES = 16 << 20
MAX_JSON_DELIMITERS = (
    1_000_000  # occurrences of "[", "{" and ":", which bound the time that parsing blocks every stream
)
MAX_HEADER_BYTES = 64 << 10
MAX_SCHEMA_CHARACTERS = 2 << 20  # in a schema, regex or grammar, and in all tools together
MAX_N = 128  # `n`, for each prompt
MAX_PROMPTS = 256
MAX_CHOICES_PER_REQUEST = 4096  # prompts times `n`
MAX_REQUEST_MEMORY_BYTES = 512 << 20  # the memory that all of one request's choices take while queued
MAX_OPEN_REQUESTS_MEMORY_BYTES = 1 << 30  # the memory of all open requests; beyond it, only small requests are admitted
MAX_MESSAGES = 20_000  # in a conversation; also the content blocks or tool calls in one message
MAX_STOP_STRINGS = 256  # stop strings
MAX_STOP_CHARACTERS = 1024  # in one stop string
MAX_TOKENIZE_TOKENS = 1 << 20  # in /tokenize, /detokenize and count_tokens, unless the context is longer
