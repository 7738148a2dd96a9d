"""Networks and checkpoint readers. They know nothing of search."""
