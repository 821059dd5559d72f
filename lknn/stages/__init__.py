"""The stages of a job, a file each.

A stage's public function runs on the driver: it plans parts, has workers run them, and checks
and joins their records. Parts carry locations and ranges, never rows.
"""
