"""What a request's text tells: its conversation, and the kind of answer that it asks for."""
