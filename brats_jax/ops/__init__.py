"""Array primitives, in the implementation that is fastest on each platform."""
