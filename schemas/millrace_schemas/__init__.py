"""The words that every stage shares. No I/O."""
