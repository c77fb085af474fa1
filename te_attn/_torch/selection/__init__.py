"""Selection for real calls on real devices: remembered, logged, tuned and reported."""
