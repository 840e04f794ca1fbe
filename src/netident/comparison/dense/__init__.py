"""The verdict on two dense networks, from a proof or a witness."""
