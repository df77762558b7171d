"""The OpenAI API: parsers and encoders."""
