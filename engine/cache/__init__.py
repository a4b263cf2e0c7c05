"""The KV cache on the host: what each layer keeps, pages, block tables and the prefix cache."""
