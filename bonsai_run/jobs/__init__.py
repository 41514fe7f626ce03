"""Jobs: many items in, and one result out for each, in order."""
