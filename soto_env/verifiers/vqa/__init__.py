"""The `vqa` verifier and the Soft-TIFA judge: an image-text model answers questions about the image."""
