"""Speculative decoding: drafts from n-grams or a draft model."""
