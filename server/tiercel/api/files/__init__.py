"""Uploaded documents: text extraction, storage, and attachment to a conversation."""
