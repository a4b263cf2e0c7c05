"""Speculative decoding: drafts of a row's next tokens, which one step then verifies at once."""
