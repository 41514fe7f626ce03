"""All between text and tokens: the tokenizer, templates, replies, tool calls and constraints."""
