"""Code that all API formats share, to translate requests and to format responses."""
