pytest_plugins = ["fixtures.options", "fixtures.introduction", "fixtures.sample", "fixtures.sweeps"]
