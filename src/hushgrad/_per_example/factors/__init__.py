"""What a pass keeps of each example's gradient, and the norms and sums that are made from that."""
