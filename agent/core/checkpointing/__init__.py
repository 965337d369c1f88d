"""The leader's decisions about which snapshots to keep, replicate and save."""
