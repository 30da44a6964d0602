"""OpenAI's Batches API. `tiercel batch` shares the input and result formats."""
