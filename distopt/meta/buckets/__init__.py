"""The buckets that stages hand over by name. Unlike the stages themselves, these need torch."""
