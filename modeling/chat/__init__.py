"""Conversations, and the chat templates that turn them into tokens. Nothing here imports torch."""
