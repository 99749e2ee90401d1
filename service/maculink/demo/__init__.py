"""Sample studies, and a temporary service that processes them."""
