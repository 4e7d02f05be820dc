"""Tools as users define them."""
