"""From live state to a snapshot, from a snapshot to a DCP folder, and back."""
