"""From the arguments of a public call to checked ones, in the form that every route takes."""
