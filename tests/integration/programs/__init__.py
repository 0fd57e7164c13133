"""Programs that tests run in processes of their own, and the parts that both use."""
