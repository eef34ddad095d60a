"""`draftgate tune`: measure every profile, advise, and seed the router."""
