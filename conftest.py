pytest_plugins = ["fixtures.options", "fixtures.sample", "fixtures.sweeps"]
