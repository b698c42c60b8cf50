"""The closed form of Micron's talk."""
