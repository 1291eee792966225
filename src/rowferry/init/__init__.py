"""`rowferry init`: a first job from a data file and a sample request."""
