"""Typed calls between processes. All but `address` and `failure` load ZeroMQ or msgspec."""
