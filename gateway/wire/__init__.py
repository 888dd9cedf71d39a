"""One module for each API: from its body to messages, and from a plan back to its body."""
