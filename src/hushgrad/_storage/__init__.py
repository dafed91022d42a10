"""What a run leaves on disk: its `checkpoint`, and its `report`."""
