"""Chat for all APIs: tools into the prompt and the grammar, tool calls and reasoning out of the reply."""
