"""The stages that match a row with others by key: dedupe, previous, lookup and join; and unnest."""
