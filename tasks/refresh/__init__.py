"""Refreshes: finding a model's new text, training a challenger once there is enough, and keeping the disk bounded."""
