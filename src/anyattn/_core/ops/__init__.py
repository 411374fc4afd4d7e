"""Each `Op` that `dispatch.resolve` takes."""
