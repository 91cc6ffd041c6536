"""Everything on disk: the workspace, manifests, shards, checkpoints and the run journal."""
