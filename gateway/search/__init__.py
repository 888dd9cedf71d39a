"""What is known about text: tokens, embeddings, relevance, summaries and entities."""
