"""`make soak`: mixed requests through two gateways on PostgreSQL, while every kind of process fails."""
