"""The stages, as plain functions: data, launching and supervising, tracking, export."""
