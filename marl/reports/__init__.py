"""From run folders to a page, figures and tables."""
