"""What chats and responses share: tools into the prompt and the grammar, calls and reasoning out of the text."""
