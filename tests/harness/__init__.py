"""What end-to-end tests drive: a lab, and clusters in it."""
