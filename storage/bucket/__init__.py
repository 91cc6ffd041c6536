"""A workspace in a bucket. The bucket is the record, and each machine has a working copy of the parts that it uses."""
