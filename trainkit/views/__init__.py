"""Shows reports and runs. Only this package and the lessons import ipywidgets or matplotlib."""
