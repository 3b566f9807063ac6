"""Every use of a private torch API. Each has a contract test in tests/_torch."""
