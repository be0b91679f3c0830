"""The angular margin on a matrix of cosines."""
