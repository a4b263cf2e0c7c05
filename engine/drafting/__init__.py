"""Speculation: guesses at a row's next tokens, which one step then checks all at once."""
