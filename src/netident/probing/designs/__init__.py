"""The sets of points, and the checks that their theorems need."""
