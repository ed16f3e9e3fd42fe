"""Energy and area of circuits."""
