"""Prediction without torch or the MM libraries, which take seconds to import."""
