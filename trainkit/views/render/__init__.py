"""A report as text, HTML, Markdown and plots."""
