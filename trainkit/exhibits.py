"""The public path of the classes in a report's `exhibits`."""

from trainkit.report.exhibits import Curves, Exhibit, Lane, Lanes, Line, Listing, Mark, Note, Span, Table

__all__ = ["Curves", "Exhibit", "Lane", "Lanes", "Line", "Listing", "Mark", "Note", "Span", "Table"]
