"""The meter inside other frameworks."""
