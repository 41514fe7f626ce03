"""Between text and tokens: templates, replies, tool calls and constraints. It knows no engine."""
