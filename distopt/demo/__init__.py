"""What `distopt demo` trains: a small character-level GPT, on text that ships with Python."""
