"""One file for each small kernel around the main loops. A step adds its launches and returns what they write."""
