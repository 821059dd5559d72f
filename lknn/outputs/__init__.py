"""An output turns neighbours into columns of a result, and counts what the report needs."""
