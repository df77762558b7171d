"""The Responses API, whose replies can be stored and can outlive their connection."""
