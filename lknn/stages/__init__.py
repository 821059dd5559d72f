"""These are the stages of a job that read or write users' files, or an index's stored parts.

Each has one shape. Its public function runs on the driver, where it plans tasks, has the workers
run them, and joins their results. Tasks carry locations and ranges, never rows. The stages that an
in-memory index shares (survey, labels and check) are in `lknn.index`.
"""
