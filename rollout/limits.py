"""The sizes past which a request is refused, as in docs/api.md. Every layer may import this."""

SAMPLES_PER_PROMPT = 1 << 16
SAMPLES_PER_CALL = 1 << 22
INTEGER_BITS = 1024  # A seed may be a whole digest.

TEXT_CHARACTERS = 1 << 23  # Of one prompt or completion; for a chat, with its tools.
MESSAGES = 1 << 14

STOP_STRINGS = 1024
STOP_STRING_CHARACTERS = 4096
STOP_IDS = 1 << 16
LISTED_IDS = 1 << 19  # In logit_bias or logprob_token_ids, which may name a whole vocabulary.

GRAMMAR_CHARACTERS = 1 << 20  # Of a schema as JSON, or of all choices together.
REGEX_CHARACTERS = 1 << 15  # Also of a schema's patterns together.
CHOICES = 1 << 16
# llguidance recurses over these two, and must not overflow a thread's stack of 2 MiB.
SCHEMA_DEPTH = 256
SCHEMA_PROPERTIES = 4096
SCHEMA_JOINED = 16  # Patterns in one allOf or patternProperties.
