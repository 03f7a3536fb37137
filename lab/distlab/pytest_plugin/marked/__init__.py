"""`@pytest.mark.distlab`: a test function that runs on every rank."""
