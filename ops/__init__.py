"""The ops, described once and free of any framework. Everything under `tricaffe.ops` is private."""
