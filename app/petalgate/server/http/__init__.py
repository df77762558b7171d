"""What all routes share: reading bodies, error responses, and running and streaming generations."""
