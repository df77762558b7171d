"""The paged KV cache: what a layer keeps, which pages a sequence holds, and the tensors behind them."""
