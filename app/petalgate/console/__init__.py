"""The browser console: its files, and the route that renders its Markdown."""
