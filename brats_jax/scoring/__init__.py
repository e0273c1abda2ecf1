"""The challenges' metrics, and statistics on them. No module here imports JAX."""
