"""The web console: a page of plain JavaScript, and the resources that serve it."""
