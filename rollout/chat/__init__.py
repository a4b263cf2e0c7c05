"""From chat messages to token ids. The library, the command line and the server all come here."""
